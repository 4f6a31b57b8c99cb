"""What ComfyUI does after 0.33, written into small models. `test_packs.py` has a layer's preferred attention."""

import contextlib
import functools
import sys
import types

import comfy.ops
import pytest
import torch
from comfy.ldm.modules import attention
from comfy.ldm.modules.diffusionmodules import model as vae_code
from comfy.ldm.wan import model as wan
from host_support import QUICK_BACKEND, all_compiled, assert_close, assert_differs, quickstep, same_picture

from harness.families import FAMILIES, make_model, sample
from harness.quantised import quantised_model
from harness.server import distance
from harness.vaes import make_vae, seeded_latent
from quickstep.compilers.devices import Cpu
from quickstep.compilers.runtime import catalogue
from quickstep.compilers.runtime.plan import Plan
from quickstep.compilers.runtime.verifier import Compared, Verifier
from quickstep.nodes import ApplyStableFastVAE
from quickstep.nodes.network import Network
from support import counting, needs_recent

WAN = FAMILIES["Wan"].changed(dim=256, ffn_dim=256, num_heads=2, num_layers=2)


@pytest.fixture
def runs(monkeypatch):
    """What each run tells its node."""
    told, end = [], Network.end
    monkeypatch.setattr(Network, "end", lambda network, run: told.append(run) or end(network, run))
    return told


def with_forward(model, forward):
    kind = type("Newer", (wan.WanAttentionBlock,), {"forward": forward})
    for block in model.model.diffusion_model.blocks:
        block.__class__ = kind
    return model


@pytest.mark.parametrize("is_announced", [True, False])
@torch.inference_mode()
def test_a_vae_whose_blocks_add_into_their_input_in_bands(is_announced, runs, monkeypatch):
    def forward(self, x, *args, original=vae_code.ResnetBlock.forward, **kwargs):
        if self.in_channels != self.out_channels:
            return original(self, x, *args, **kwargs)
        x, change = x.contiguous(memory_format=torch.channels_last), self.conv1(self.norm1(x))
        for rows, band in zip(x.chunk(2, 2), change.chunk(2, 2), strict=True):
            rows.add_(band)
        return x

    vae = make_vae("Flux 2")
    monkeypatch.setattr(vae_code.ResnetBlock, "forward", forward)
    monkeypatch.setattr(vae_code, "fused_norm_served", lambda device, dtype: is_announced, raising=False)
    vae.first_stage_model.decoder.mid.block_1.fused_norm = True
    with counting() as moved:
        result = ApplyStableFastVAE().apply(vae, QUICK_BACKEND)[0].decode(latent := seeded_latent(vae))
    assert_close(result, vae.decode(latent))
    assert (
        (moved["compiled_calls"] == 0)
        == is_announced
        == any("fused kernels" in each.details for each in runs[-1].reasons)
    )


@needs_recent
def test_a_block_picks_its_attention_by_the_class_of_a_weight(monkeypatch):
    def forward(self, x, e, freqs, context, **kwargs):
        is_quantised = isinstance(self.self_attn.q.weight, comfy.ops.QuantizedTensor)
        return x + self.ffn(x) * (3 if is_quantised else 1)

    monkeypatch.setattr(Verifier, "verify", lambda *args: Compared())
    dense = all_compiled(with_forward(make_model(WAN), forward))
    model = with_forward(quantised_model(WAN, "int8"), forward)
    with counting() as moved:
        assert distance(result := sample(quickstep(model)), sample(model)) < 0.01
    assert distance(result, dense) > 0.1 and moved["compiled_calls"] > 0 and "class of a tensor" in moved.fallbacks


def test_a_layer_assigns_its_weights_data():
    def forward(self, x, e, freqs, context, **kwargs):
        if self.ffn[0].weight.is_contiguous():
            self.ffn[0].weight.data = self.ffn[0].weight.data.T.contiguous().T
        return x + self.ffn(x)

    theirs, ours = (with_forward(make_model(WAN), forward) for _ in range(2))
    same_picture(theirs, compiled=quickstep(ours))
    assert not ours.model.diffusion_model.blocks[1].ffn[0].weight.is_contiguous()


class Recorder:
    """Its pause is a flag, and not a count."""

    is_paused = False

    @contextlib.contextmanager
    def pause(self):
        self.is_paused = True
        try:
            yield
        finally:
            self.is_paused = False


@pytest.fixture
def recorder(monkeypatch):
    recorder, module = Recorder(), sys.modules.get("comfy.model_prefetch") or types.ModuleType("comfy.model_prefetch")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setattr(module, "pause_malloc_graph", recorder.pause, raising=False)
    monkeypatch.setattr(module, "malloc_graph_enabled", lambda device: True, raising=False)
    recorder.module = module
    return recorder


def test_our_pause_of_the_recorder_does_not_end_comfyuis_own(recorder):
    def wrapper(run, *args, **kwargs):
        with recorder.module.pause_malloc_graph():
            result = run(*args, **kwargs)
            states.append(recorder.is_paused)
        return result

    model, states = make_model(WAN), []
    model.add_wrapper("diffusion_model", wrapper)
    all_compiled(model)
    assert states == [True] * 4 and not recorder.is_paused and recorder.module.pause_malloc_graph == recorder.pause


def test_a_packages_first_run_is_not_recorded_and_what_it_leaves_is_given_back(recorder, interpreter, monkeypatch):
    all_compiled(model := make_model(WAN), "interpreter")
    events, execute = [], Plan.execute
    monkeypatch.setattr(catalogue, "_catalogue_for", functools.cache(catalogue.Catalogue))  # a restart
    monkeypatch.setattr(Plan, "execute", lambda *args: events.append(recorder.is_paused) or execute(*args))
    monkeypatch.setattr(Cpu, "empty_cache", lambda self: events.append("given back"))
    all_compiled(model, "interpreter", builds=0, steps=3)
    assert events[:2] == [True, "given back"] and events[-1] is False


class PrefixCache:
    def __init__(self):
        self.rows = {}


def with_closures(model, closure_for):
    """Have the model hand each block a function, as newer ones hand them their attention."""

    def forward(self, x, e, freqs, context, transformer_options={}, attend=None, **kwargs):  # noqa: B006
        return x + self.ffn(attend(self.self_attn.q(x)))

    def give(block, args, kwargs):
        return args, kwargs | {"attend": closure_for(block, kwargs["transformer_options"])}

    for block in with_forward(model, forward).model.diffusion_model.blocks:
        block.register_forward_pre_hook(give, with_kwargs=True)
    return model


def test_a_first_pass_that_fills_a_cache_leaves_no_message(runs):
    def closure_for(block, options):
        if float(options["sigmas"][0]) == float(options["sample_sigmas"][0]):
            return lambda q: cache.rows.setdefault(block, q[:, :1] * 2) + q
        prefix = cache.rows[block]
        return lambda q: prefix + q

    cache, results = PrefixCache(), []
    model = with_closures(make_model(WAN), closure_for)
    for patcher in (model, quickstep(model)):
        cache.rows.clear()
        with counting() as moved:
            results.append(sample(patcher, steps=4))
    assert_close(*results)
    assert moved["eager_calls"] == 2 and moved["compiled_calls"] >= 6 and not runs[-1].reasons


def test_a_sparse_attention_that_comes_as_a_closure_on_some_steps():
    def closure_for(block, options):
        def sparse(q):
            return attention.attention_pytorch(q, q[:, ::stride], q[:, ::stride], 2)

        stride = 1 if is_dense or float(options["sigmas"][0]) == float(options["sample_sigmas"][0]) else 3
        return sparse

    model, is_dense = with_closures(make_model(WAN), closure_for), True
    dense, is_dense = same_picture(model, steps=3).result, False
    assert_differs(same_picture(model, steps=3).result, dense)


@needs_recent
def test_a_norm_and_a_residual_that_are_folded_into_an_int8_product(monkeypatch):
    """ComfyUI passes the layer by, unless the layer says that it must be called."""

    def linear_input_act(linear, x, residual):
        x = torch.nn.functional.rms_norm(x, x.shape[-1:])
        if getattr(linear, "comfy_force_forward", False) or not isinstance(linear.weight, comfy.ops.QuantizedTensor):
            return residual + 0.5 * linear(x)
        return residual + 0.5 * torch.nn.functional.linear(x, linear.weight, linear.bias)

    folded = types.FunctionType(linear_input_act.__code__, vars(comfy.ops))
    model = with_forward(quantised_model(WAN, "int8"), lambda self, x, *args, **kwargs: folded(self.ffn[0], x, x))
    with counting() as moved:
        assert distance(sample(quickstep(model)), sample(model)) < 0.01
    assert moved["compiled_calls"] > 0 == moved["eager_calls"], moved.fallbacks


@needs_recent
def test_a_block_passes_keywords_to_a_quantised_layer(monkeypatch):
    def forward(self, input, *args, gain=1.0, stock=None, **kwargs):
        return stock(self, input, *args, **kwargs) * gain

    model = quantised_model(WAN, "int8")
    kind, results = type(model.model.diffusion_model.blocks[0].ffn[0]), []
    newer = types.FunctionType(forward.__code__, vars(comfy.ops))
    newer.__kwdefaults__ = {"gain": 1.0, "stock": kind.forward}
    monkeypatch.setattr(kind, "forward", newer)
    with_forward(model, lambda self, x, *args, **kwargs: x + self.ffn[0](x, gain=self.gain))
    for gain in (1.0, 3.0):
        monkeypatch.setattr(wan.WanAttentionBlock, "gain", gain, raising=False)
        with counting() as moved:
            results.append(sample(quickstep(model)))
        assert moved["compiled_calls"] > 0 == moved["eager_calls"], moved.fallbacks
        assert distance(results[-1], sample(model)) < 0.01
    assert_differs(*results)
