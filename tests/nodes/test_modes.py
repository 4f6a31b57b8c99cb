"""Today's families in each of their modes, dense and quantised, and one run of each of ComfyUI's other networks."""

import contextlib

import pytest
from comfy.ldm.modules.attention import attention_pytorch
from host_support import TOLERANCE, assert_close, quickstep

from harness.families import make_model, sample
from harness.flops import Flops, uncounted
from harness.modes import MODES, NEWER_USES
from harness.other_families import OTHERS
from harness.quantised import quantised_model
from harness.server import distance
from quickstep.compilers.runtime import plan, planner, session, verifier
from quickstep.compilers.runtime.outcomes import Eager
from quickstep.compilers.runtime.race import Races
from quickstep.compilers.support.reasons import Code, Reason
from support import IS_RECENT, case, counting

#: Their routing or windows depend on the values in tensors, so their blocks are split.
SPLIT = ("HiDream:", "SeedVR2", "Hunyuan3D 2.1")
#: For each kind of weights, how the names of the modes that CI runs end. In int8 those are the most used families.
IN_CI = {
    "dense": ("text", "edit"),
    "int8 convrot": ("MiniMax H3: text", "LTX-2.3: text", "Qwen-Image: text", "Krea 2: text", "Wan: text"),
    "fp8": (),
}


def with_torchs_attention(patcher):
    """A layer that rounds would turn the last digits by which two attention kernels differ into whole steps."""
    patcher = patcher.clone()
    options = patcher.model_options["transformer_options"]
    options["optimized_attention_override"] = lambda _, *args, **kwargs: attention_pytorch(*args, **kwargs)
    return patcher


def multiplications_in_python(run, is_compiled=True):
    """Count those that blocks make outside packages, or in call-outs."""
    counter, inside, call, answer = Flops(), [], session.Session._call, plan.live_answer

    def counted(self, router, *args):
        with contextlib.ExitStack() as stack:
            if router.module in self._sites and not inside:
                inside.append(stack.enter_context(counter))
                stack.callback(inside.clear)
            return call(self, router, *args)

    def called_out(*entries):
        def counted_again(*args):
            with counter:
                return answer(*entries)(*args)

        return counted_again

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(session.Session, "_call", counted)
        patch.setattr(plan.Plan, "_run", uncounted(plan.Plan._run))
        patch.setattr(verifier.Verifier, "verify", lambda *args: verifier.Compared())
        patch.setattr(Races, "enter", lambda *args: False)
        patch.setattr(plan, "live_answer", called_out)
        if not is_compiled:
            counting_only = Eager(Reason(Code.UNSUPPORTED_CALL, "it is being counted"))
            patch.setattr(planner.Planner, "decide", lambda *args, **kwargs: counting_only)
        run()
    return counter.total


def mode_cases():
    for name, mode in MODES.items():
        has_mode = mode.family.is_available and (IS_RECENT or name not in NEWER_USES)
        for weights, in_ci in IN_CI.items():
            is_available = has_mode and (IS_RECENT or weights == "dense")
            yield case(name, weights, is_swept=not name.endswith(in_ci), is_available=is_available)


@pytest.mark.parametrize(("name", "weights"), list(mode_cases()))
def test_a_mode_equals_eager_and_is_built_once(name, weights):
    mode = MODES[name]
    model = make_model(mode.family) if weights == "dense" else quantised_model(mode.family, weights)
    ours, eager = quickstep(model), with_torchs_attention(model)
    for size, tokens in zip(mode.sizes, (9, 14), strict=True):
        with counting() as moved:
            result = mode.sample(ours, size, tokens)
        assert distance(result, mode.sample(eager, size, tokens)) < (TOLERANCE if weights == "dense" else 0.01)
        assert moved["compiled_calls"] > 0 and (moved["eager_calls"] == 0 or name.startswith(SPLIT)), moved.fallbacks
    assert moved["builds"] == 0
    left, whole = (multiplications_in_python(lambda: mode.sample(ours), each) for each in (True, False))
    # SeedVR2 also has lone linear layers beside its attention, which a build would not speed up.
    assert whole > 0 and left <= whole * (0.2 if name.startswith("SeedVR2") else 0.1)


@pytest.mark.sweep
@pytest.mark.parametrize("name", [case(name, is_available=each.is_available) for name, each in OTHERS.items()])
def test_another_network_equals_eager(name):
    model = make_model(OTHERS[name])
    with counting() as moved:
        result = sample(quickstep(model))
    assert_close(result, sample(model))
    if name == "Wan Animate 2":  # it calls its blocks' parts itself
        assert "never called" in moved.fallbacks
    else:
        assert moved["compiled_calls"] > 0 and (moved["eager_calls"] > 0) == name.startswith(SPLIT), moved.fallbacks
