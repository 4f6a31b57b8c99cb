"""Packages built from diffusers' blocks by the real `spaces`, run on ComfyUI's weights."""

import functools
import json
import re
import sys

import pytest
import spaces
import torch
from host_support import assert_differs, quickstep, same_picture
from torch._functorch._aot_autograd.subclass_parametrization import unwrap_tensor_subclass_parameters

from harness.families import FAMILIES, make_model, sample, with_lora
from harness.server import distance
from quickstep.compilers.backends import pt2
from quickstep.compilers.runtime.catalogue import shared_catalogue
from quickstep.nodes import LoadAOTIBlocks
from support import case, counting

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the packages of `spaces` are for Linux")
QUICKLY = {"cpp.vec_isa_ok": True, "aot_inductor.compile_wrapper_opt_level": "O0", "compile_threads": 1}
AUTO = torch.export.Dim.AUTO
r = torch.randn


def examples(name):
    """Return the block, its arguments as diffusers passes them, and the axes that may vary."""
    from diffusers.models.transformers import (
        transformer_flux,
        transformer_qwenimage,
        transformer_wan,
        transformer_z_image,
    )

    streams = {"hidden_states": r(1, 16, 64), "encoder_hidden_states": r(1, 9, 64)}
    if name.startswith("Flux"):
        arguments = streams | {
            "temb": r(1, 64),
            "image_rotary_emb": (r(25, 32), r(25, 32)),
            "joint_attention_kwargs": None,
        }
        return (
            getattr(transformer_flux, name)(64, 2, 32),
            (),
            arguments,
            ({1: AUTO}, None, None, ({0: AUTO},) * 2, None),
        )
    if name.startswith("Wan"):
        block = transformer_wan.WanTransformerBlock(256, 512, 2, cross_attn_norm=True)
        arguments = (r(2, 32, 256), r(2, 9, 256), r(2, 6, 256), (r(1, 32, 1, 128), r(1, 32, 1, 128)))
        return block, arguments, {}, ({1: AUTO}, None, None, ({1: AUTO},) * 2)
    if name.startswith("Qwen"):
        tables = (r(16, 16, dtype=torch.complex64), r(9, 16, dtype=torch.complex64))
        arguments = streams | {"encoder_hidden_states_mask": None, "temb": r(1, 64), "image_rotary_emb": tables}
        return transformer_qwenimage.QwenImageTransformerBlock(64, 2, 32), (), arguments, None
    block = transformer_z_image.ZImageTransformerBlock(0, 256, 8, 8, 1e-5, True)
    block.feed_forward = transformer_z_image.FeedForward(256, 1024)  # as wide as the seeded model's
    arguments = (r(1, 48, 256), torch.ones(1, 48, dtype=torch.bool), r(1, 48, 16, dtype=torch.complex64), r(1, 256))
    return block, arguments, {}, ({1: AUTO}, {1: AUTO}, {1: AUTO}, None)


@pytest.fixture(scope="module")
def built(cache):
    @functools.cache
    def build(name, quantised=False):
        file = (folder := cache / "spaces" / f"{name}-{quantised}") / "root" / "package.pt2"
        if not file.exists():
            block, args, kwargs, dynamic = examples(name)
            block.eval().requires_grad_(False)
            if quantised:
                from torchao.quantization import Int8WeightOnlyConfig, quantize_

                quantize_(block, Int8WeightOnlyConfig())
                unwrap_tensor_subclass_parameters(block)
            spaces.aoti_compile_and_save(
                folder, torch.export.export(block, args, kwargs, dynamic_shapes=dynamic), QUICKLY
            )
        return file.read_bytes()

    return build


def loaded(model, variant=""):
    return LoadAOTIBlocks().load(model, "fleet/blocks", variant)[0]


def run(model, variant="", **settings):
    with counting() as moved:
        moved.result = sample(loaded(model, variant), **settings)
    moved.distance = distance(moved.result, sample(model, **settings))
    return moved


LAYOUTS = {
    "Flux": {
        "FluxTransformerBlock": "FluxTransformerBlock",
        "FluxSingleTransformerBlock": "FluxSingleTransformerBlock",
    },
    "Wan": {"package/submodules/blocks": "WanTransformerBlock"},
    "Qwen-Image": {"package/submodules/transformer_blocks": "QwenImageTransformerBlock"},
    "Z-Image": {"ZImageTransformerBlock": "ZImageTransformerBlock"},
}


@pytest.mark.parametrize("family", [case(family, is_swept=family != "Wan") for family in LAYOUTS])
def test_the_package_matches_comfyui_with_and_without_a_lora(family, built, hub):
    hub.add("fleet/blocks", {f"{folder}/package.pt2": built(name) for folder, name in LAYOUTS[family].items()})
    model = make_model(FAMILIES[family])
    plain, patched = run(model), run(with_lora(model))
    for moved in (plain, patched):
        assert moved.distance < 1e-4 and moved["builds"] == 0 < moved["compiled_calls"], moved.fallbacks
        # Z-Image's text refiner has no modulation, and so is another block than the package's.
        assert set(re.findall(r"(\w+)\.\d+ \(", moved.fallbacks)) <= {"context_refiner"}, moved.fallbacks
    assert_differs(patched.result, plain.result)


def test_a_package_is_used_only_at_sizes_that_fit(built, hub):
    hub.add("fleet/blocks", {"WanTransformerBlock/package.pt2": built("WanTransformerBlock")})
    model = make_model(FAMILIES["Wan"])
    wider, longer = run(model, size=(8, 12)), run(model, tokens=12)
    assert max(wider.distance, longer.distance) < 1e-4
    assert wider["eager_calls"] == 0 == longer["compiled_calls"]
    assert "needs an input of float32 [2, 9, 256], and this call has float32 [2, 12, 256]" in longer.fallbacks
    assert same_picture(model, compiled=quickstep(loaded(model)), tokens=12)["eager_calls"] == 0


def test_a_package_for_another_model(built, hub):
    hub.add("fleet/blocks", {"WanTransformerBlock/package.pt2": built("WanTransformerBlock")})
    family = FAMILIES["Wan"]
    moved = run(make_model(type(family)(family.config_class, family.config | {"ffn_dim": 384}, 48)))
    assert moved.distance == 0 and "for another model" in moved.fallbacks and "384" in moved.fallbacks


def test_a_package_that_crashes_does_so_in_the_worker(built, hub, tmp_path):
    (file := tmp_path / "package.pt2").write_bytes(built("WanTransformerBlock"))
    with pt2.opened(file) as archive:
        files = pt2.read_model(archive)
    library = next(name for name in files if name.endswith(".so"))
    files[library] = files[library][:8192]  # mapped past its end, which is a bus error
    hub.add("fleet/blocks", {"WanTransformerBlock/package.pt2": pt2.pack({"model": files})})
    moved = run(make_model(FAMILIES["Wan"]))
    assert moved.distance == 0 and "a trial of its package crashed" in moved.fallbacks


def test_a_lossy_variant_is_used_only_when_named(built, hub):
    package = built("WanTransformerBlock", quantised=True)
    hub.add(
        "fleet/blocks",
        {"WanTransformerBlock.int8/package.pt2": package, "package/submodules/blocks/package.pt2": package},
    )
    model = make_model(FAMILIES["Wan"])
    unnamed = run(model)
    assert unnamed.distance == 0 and "set the variant to lossy" in unnamed.fallbacks
    for variant in (" INT8 ", "lossy"):
        named = run(with_lora(model), variant)
        assert 1e-4 < named.distance < 0.05 and named["eager_calls"] == 0, named.fallbacks
        assert "may change the picture" in named.notes


def test_kernels_need_trust_of_their_own(built, hub, tmp_path, monkeypatch):
    config = {"kernels": [{"repo_id": "others/attention", "revision": "main", "trust_remote_code": True}]}
    files = {
        "WanTransformerBlock/package.pt2": built("WanTransformerBlock"),
        "config.json": json.dumps(config).encode(),
    }
    hub.add("fleet/blocks", files)
    model = make_model(FAMILIES["Wan"])
    assert "quickstep trust others/attention" in run(model).fallbacks and not hub.downloads

    (tmp_path / "kernels.py").write_text("asked = []\ndef get_kernel(**arguments): asked.append(arguments)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "kernels", None)  # the real one, if it was imported, is put back afterwards
    del sys.modules["kernels"]
    monkeypatch.setenv("QUICKSTEP_TRUST", "fleet/*, others/attention")
    shared_catalogue().packages.builder.stop()  # so that the next worker finds the module
    assert run(model)["eager_calls"] == 0
    assert sys.modules["kernels"].asked == [{"repo_id": "others/attention", "revision": "main"}]
