import re

import pytest
import torch
from host_support import QUICK_BACKEND, all_compiled, assert_differs, quickstep

from harness.families import FAMILIES, make_model, sample, with_lora
from harness.host import PROJECT
from harness.server import distance
from support import case, counting, swept


def fp32_cases():
    for family in FAMILIES:
        yield pytest.param(family, QUICK_BACKEND, marks=[pytest.mark.oldest] * (family in ("SD1.5", "Flux", "Wan")))
        yield (family, "aoti") if family in ("Flux", "Wan") else swept(family, "aoti")
        yield swept(family, "inductor")


@pytest.mark.parametrize(("family", "backend"), list(fp32_cases()))
def test_fp32(family, backend):
    model = make_model(FAMILIES[family])
    all_compiled(model, backend, cfg=1.0)
    plain = all_compiled(model, backend, builds=0)
    all_compiled(model, backend, builds=0, size=(10, 14), batch=2, tokens=40)
    assert_differs(all_compiled(with_lora(model), backend, builds=0), plain)


def half_precision_cases():
    for family in FAMILIES:
        for dtype in ("float16", "bfloat16"):
            # Many CPUs convolve very slowly in half precision. The soft GPU's tests have a UNet in fp16.
            yield case(family, dtype, QUICK_BACKEND, is_swept=family in ("SD1.5", "SD2", "SDXL"))
            yield (family, dtype, "aoti") if (family, dtype) == ("Wan", "float16") else swept(family, dtype, "aoti")


@pytest.mark.parametrize(("family", "dtype", "backend"), list(half_precision_cases()))
def test_half_precision_errs_at_most_twice_as_much_as_eager(family, dtype, backend):
    model, exact = make_model(FAMILIES[family], dtype=getattr(torch, dtype)), make_model(FAMILIES[family])
    exact.model.diffusion_model.load_state_dict(model.model.diffusion_model.state_dict())
    reference = sample(exact, steps=1)
    with counting() as moved:
        ours = distance(sample(quickstep(model, backend), steps=1), reference)
    eager = distance(sample(model, steps=1), reference)
    print(f"{family} {dtype} {backend}: {ours / eager:.2f} times eager's error")
    assert ours <= 2 * eager
    assert moved["compiled_calls"] > 0 == moved["eager_calls"], moved.fallbacks


@pytest.mark.quick
def test_the_compatibility_page_lists_the_tested_families():
    page = (PROJECT / "docs" / "compatibility.md").read_text(encoding="utf-8")
    table = page.partition("## Families")[2].partition("\n## ")[0]
    listed = [name for row in re.findall(r"^\| (.+?) \| `", table, re.MULTILINE) for name in row.split(", ")]
    assert sorted(listed) == sorted(FAMILIES)
