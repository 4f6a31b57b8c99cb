"""GGUF's packed bytes are inputs of a block's program. Where the real pack is absent, a small one stands in for it."""

from types import SimpleNamespace

import comfy.lora
import comfy.model_patcher
import comfy.ops
import comfy.utils
import pytest
import torch
from host_support import all_compiled, assert_differs

from harness.families import FAMILIES, with_lora
from harness.gguf_models import FOLDER, FORMATS, packed_model, real_pack
from quickstep.compilers.runtime.plan import Plan

WAN = FAMILIES["Wan"]


class Packed(torch.Tensor):
    def __new__(cls, data, tensor_type, tensor_shape):
        packed = data.as_subclass(cls)
        packed.tensor_type, packed.tensor_shape = tensor_type, tensor_shape
        return packed

    def __init__(self, *args, **kwargs):
        pass

    @property
    def shape(self):
        return self.__dict__.get("tensor_shape", self.size())


class Operations(comfy.ops.manual_cast):
    """Reads Q8_0, in which each 32 values have one fp16 scale, through the methods that the real pack has."""

    class Linear(comfy.ops.manual_cast.Linear):
        dequant_dtype = None

        def _load_from_state_dict(self, weights, prefix, *args):
            self.bias = torch.nn.Parameter(weights[prefix + "bias"], requires_grad=False)
            self._parameters["weight"] = weights[prefix + "weight"]

        def _apply(self, *args, **kwargs):
            return self

        def is_ggml_quantized(self):
            return isinstance(self.weight, Packed)

        def get_weight(self, stored, dtype):
            if hasattr(stored, "tensor_type"):
                blocks = stored.data.reshape(-1, 34)
                values = blocks[:, :2].view(torch.float16) * blocks[:, 2:].view(torch.int8)
                dense = values.reshape(stored.tensor_shape).to(dtype)
            else:
                dense = stored.to(dtype)
            for patches, key in getattr(stored, "patches", ()):
                dense = comfy.lora.calculate_weight(patches, dense.as_subclass(torch.Tensor), key)
            return dense

        def forward_comfy_cast_weights(self, x):
            if not self.is_ggml_quantized():
                return super().forward_comfy_cast_weights(x)
            weight = self.get_weight(self.weight, x.dtype).as_subclass(torch.Tensor)
            return torch.nn.functional.linear(x, weight, self.bias)


class Patcher(comfy.model_patcher.ModelPatcher):
    def patch_weight_to_device(self, key, *args, **kwargs):
        if isinstance(weight := comfy.utils.get_attr(self.model, key), Packed):
            weight.patches = [(self.patches[key], key)] if key in self.patches else []
        else:
            super().patch_weight_to_device(key, *args, **kwargs)


SMALL_PACK = SimpleNamespace(ops=Operations, tensor=Packed, patcher=Patcher)
needs_pack = pytest.mark.skipif(FOLDER is None, reason="QUICKSTEP_GGUF_PACK names no copy of ComfyUI-GGUF")


@pytest.fixture
def programs(monkeypatch):
    seen, execute = [], Plan.execute
    monkeypatch.setattr(Plan, "execute", lambda plan, *args: seen.append(plan.trace.program) or execute(plan, *args))
    return seen


@pytest.mark.parametrize(
    ("is_real", "name", "backend"),
    [
        (False, "Q8_0", "torchscript"),
        (False, "Q8_0", "aoti"),
        *[
            pytest.param(True, name, backend, marks=needs_pack)
            for name in FORMATS
            for backend in ("torchscript", "aoti")
        ],
        pytest.param(True, "Q4_K", "inductor", marks=needs_pack),
    ],
)
def test_weights_are_unpacked_in_the_program_and_one_build_serves_every_lora(is_real, name, backend, programs):
    model = packed_model(WAN, name, real_pack() if is_real else SMALL_PACK)
    plain, patched = all_compiled(model, backend), all_compiled(with_lora(model), backend)
    other = all_compiled(with_lora(model, seed=1, strength=0.5), backend, builds=0)
    assert_differs(patched, plain)
    assert_differs(other, patched)
    assert torch.equal(all_compiled(model, backend, builds=0), plain)
    assert programs and all([dtype for dtype, _ in each.inputs].count("uint8") == 10 for each in programs)
