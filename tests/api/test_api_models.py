"""The public face, on trained models and a real pipeline."""

import json
import re
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCTC, AutoModelForImageClassification, LlamaConfig, LlamaModel

import quickstep
from harness.host import PROJECT
from harness.portable import link_folder
from harness.server import distance
from support import counting

MODELS = {
    "google/vit-base-patch16-224": (AutoModelForImageClassification, [(1, 3, 224, 224), (3, 3, 224, 224)]),
    "facebook/wav2vec2-base-960h": (AutoModelForCTC, [(1, 16_000 * seconds) for seconds in (1, 30, 7)]),
}


def python(code, folder):
    link_folder(folder / "quickstep", PROJECT)
    (folder / "script.py").write_text(code)
    return subprocess.check_output([sys.executable, "script.py"], cwd=folder, text=True)


@pytest.mark.parametrize("name", ["google/vit-base-patch16-224", "facebook/wav2vec2-base-960h"])
@pytest.mark.sweep
@pytest.mark.compiler
def test_a_trained_model(name, tmp_path):
    loader, shapes = MODELS[name]
    model, inputs = loader.from_pretrained(name).eval(), [torch.randn(shape) for shape in shapes]
    with torch.inference_mode():
        expected = [model(x).logits for x in inputs]
        quickstep.compile(model, backend="aoti")
        for number, (x, logits) in enumerate(zip(inputs, expected, strict=True)):
            with counting() as moved:
                assert distance(model(x).logits, logits) < 1e-3
            assert moved["compiled_calls"] >= 12 and moved["eager_calls"] == 0, moved.fallbacks
            assert number == 0 or moved["builds"] == 0
    code = f"""
import json, quickstep, torch, transformers
model = quickstep.compile(transformers.{loader.__name__}.from_pretrained({name!r}).eval(), backend="aoti")
with torch.inference_mode():
    model(torch.randn{shapes[-1]})
print(json.dumps(quickstep.status()))
"""
    status = json.loads(python(code, tmp_path))
    assert (status["builds"], status["eager_calls"], status["compiled_calls"]) == (0, 0, moved["compiled_calls"])


@pytest.mark.quick
def test_llama():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    model, tokens = LlamaModel(LlamaConfig(vocab_size=50, use_cache=False, **sizes)).eval(), torch.randint(50, (2, 7))
    with torch.no_grad():
        expected = model(tokens).last_hidden_state
        with counting() as moved:
            assert distance(quickstep.compile(model, backend="torchscript")(tokens).last_hidden_state, expected) < 1e-4
    assert (moved["compiled_calls"], moved["eager_calls"]) == (2, 0), moved.fallbacks


def flux_pipeline():
    from diffusers import AutoencoderKL, FlowMatchEulerDiscreteScheduler, FluxPipeline, FluxTransformer2DModel

    torch.manual_seed(0)
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "joint_attention_dim": 32, "pooled_projection_dim": 32}
    transformer = FluxTransformer2DModel(
        in_channels=16, num_layers=2, num_single_layers=2, axes_dims_rope=[4, 4, 8], **sizes
    )
    vae = AutoencoderKL(block_out_channels=(32,), shift_factor=0.1)
    pipeline = FluxPipeline(FlowMatchEulerDiscreteScheduler(), vae.eval(), None, None, None, None, transformer.eval())
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def test_a_diffusers_pipeline_before_and_after_a_lora():
    plain, ours = flux_pipeline(), flux_pipeline()
    quickstep.compile(ours.transformer, backend="torchscript")
    prompt = {"prompt_embeds": torch.randn(1, 7, 32), "pooled_prompt_embeds": torch.randn(1, 32)}
    lora = {}
    for name, layer in plain.transformer.named_modules():
        if name.endswith(("to_v", "proj_mlp")):
            lora[f"transformer.{name}.lora_A.weight"] = torch.randn(4, layer.in_features) / 2
            lora[f"transformer.{name}.lora_B.weight"] = torch.randn(layer.out_features, 4)

    def image(pipeline):
        settings = {"height": 16, "width": 16, "num_inference_steps": 2, "output_type": "pt"}
        return pipeline(**prompt, **settings, generator=torch.Generator().manual_seed(1)).images

    previous = None
    changes = [
        lambda pipeline: None,
        lambda pipeline: pipeline.load_lora_weights(dict(lora), adapter_name="style"),
        lambda pipeline: pipeline.set_adapters("style", 0.3),
        lambda pipeline: pipeline.fuse_lora(lora_scale=4.0),
        lambda pipeline: (pipeline.unfuse_lora(), pipeline.unload_lora_weights()),
    ]
    for change in changes:
        change(plain), change(ours)
        with counting() as moved:
            result = image(ours)
        assert distance(result, image(plain)) < 1e-4
        assert (moved["compiled_calls"], moved["eager_calls"]) == (8, 0), moved.fallbacks
        assert previous is None or distance(result, previous) > 2e-3
        previous = result


@pytest.mark.compiler
def test_the_examples_of_the_manual(hub, tmp_path):
    examples = re.findall(r"```python\n(.*?)```", (PROJECT / "docs" / "api.md").read_text(encoding="utf-8"), re.DOTALL)
    assert len(examples) > 4
    status = json.loads(python("\n".join([*examples, "import json; print(json.dumps(quickstep.status()))"]), tmp_path))
    assert status["compiled_calls"] > 0 == status["eager_calls"], status["fallbacks"]
    assert "quickstep.json" in hub.repos["fleet/encoder"].files


@torch.no_grad()
def test_an_encoder_that_generate_calls_outside_forward():
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    heads = {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
    config = WhisperConfig(d_model=32, encoder_layers=2, decoder_layers=2, max_source_positions=50, **heads)
    model, audio = WhisperForConditionalGeneration(config).eval(), torch.randn(1, 80, 100)
    expected = model.generate(audio, max_new_tokens=3)
    with counting() as moved:
        quickstep.uncompile(quickstep.compile(model, backend="torchscript"))
    assert 'method="generate"' in moved.notes
    with counting() as moved:
        actual = quickstep.compile(model, backend="torchscript", method="generate").generate(audio, max_new_tokens=3)
    assert torch.equal(actual, expected) and moved["compiled_calls"] >= config.encoder_layers
    assert "EncoderDecoderCache" in moved.fallbacks
