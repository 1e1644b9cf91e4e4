"""``null_cond``, keyword conditioning, and guidance that changes with time."""

import copy
import math
import pickle
import sys
from collections import UserDict

import numpy as np
import pytest
import torch
from torch import nn

from lorentzflow import flow


def field(z, t, text, lengths):
    return (text - z * t[:, None]).tanh() * lengths[:, None]


def inputs(batch=3):
    return torch.randn(batch, 4), torch.randn(batch, 4), torch.arange(batch) + 1


def calls_of(cond, batch=3, **options):
    """The batch, times and extra arguments of each call of the field."""
    calls = []

    def spy(z, t, *arguments, **keywords):
        calls.append((len(z), t, keywords or arguments))
        return -z

    flow.sample(spy, torch.zeros(batch, 4), cond=cond, **{"steps": 1, "guidance": 2.0} | options)
    return calls


@pytest.mark.parametrize("method", ["euler", "heun", "midpoint", "rk4"])
@pytest.mark.parametrize("batch", [0, 1, 3])
def test_one_doubled_call_gives_what_two_calls_give(backend, method, batch):
    z0, text, lengths, null, w = map(
        backend.put, (*inputs(batch), torch.randn(4), torch.rand(batch))
    )
    options = {"steps": 3, "method": method, "guidance": 3 * w, "rescale": 0.5, "record": True}
    options |= {"cond": (text, lengths), "stop": lambda z, t: z[:, 0] > 1}
    found = flow.sample(field, z0, null_cond=(null, lengths), **options)
    wanted = flow.sample(field, z0, uncond=lambda z, t, _, n: field(z, t, null, n), **options)
    torch.testing.assert_close(found, wanted)


def test_the_arguments_are_joined_once_with_the_null_rows_first():
    _, text, lengths = inputs()
    first, second = calls_of((text, lengths), null_cond=(torch.zeros(1, 4).double(), ...), steps=2)
    assert (first[0], second[1].tolist()) == (6, [0.5] * 6)
    torch.testing.assert_close(first[2], (torch.cat([0 * text, text]), lengths.repeat(2)))
    assert first[2][0] is second[2][0]


def test_guidance_one_does_not_double_the_batch():
    text = torch.ones(3, 4)
    ((batch, _, cond),) = calls_of((text,), null_cond=(0.0,), guidance=1.0)
    assert (batch, cond[0] is text) == (3, True)


def test_guidance_is_read_at_the_time_of_each_stage():
    seen = []

    def guidance(t):
        seen.append(t)
        return 2.0 if 0.3 < t < 0.6 else 1

    calls = calls_of((torch.ones(3),), null_cond=(0,), guidance=guidance, steps=2, method="rk4")
    assert seen == pytest.approx([k / 6 for k in (0, 1, 2, 3, 3, 4, 5, 6)])
    assert [t[0].item() for _, t, _ in calls] == pytest.approx(seen)
    assert [batch for batch, _, _ in calls] == [3, 3, 6, 6, 6, 3, 3, 3]


def test_a_dict_of_captions_masks_and_switches_is_doubled():
    table, mask = torch.ones(7, 2), torch.ones(3, 1, 1, 5, dtype=torch.bool)
    y = {"text": ("a", "b", "c"), "lengths": [5, 4, 2], "mask": mask, "size": (1, 2, 3)}
    y |= {"mode": "text", "hint": None, "table": table, "pair": (torch.ones(1, 2), mask)}
    null = {"text": "", "pair": (0.0, False)}
    found = calls_of({"y": UserDict(y)}, null_cond={"y": null})[0][2]["y"]
    assert isinstance(found, UserDict)
    assert (found["text"], found["lengths"]) == (["", "", "", "a", "b", "c"], [5, 4, 2] * 2)
    assert found["mask"].shape == (6, 1, 1, 5)
    assert [part.flatten(1)[:, 0].tolist() for part in found["pair"]] == [[0, 0, 0, 1, 1, 1]] * 2
    assert (found["size"], found["mode"], found["hint"]) == ((1, 2, 3), "text", None)
    assert found["table"] is table


def test_keywords_reach_both_fields_in_the_dtype_of_their_weights():
    z0, text, _ = inputs()
    layer = nn.Linear(4, 4).double()

    def model(z, t, *, text):
        return layer(z) + layer(text)

    options = {"steps": 2, "guidance": 2.0, "cond": {"text": text}}
    found = flow.sample(model, z0, null_cond={"text": 0.0}, **options).state
    wanted = flow.sample(model, z0, uncond=lambda z, t, text: model(z, t, text=0 * text), **options)
    torch.testing.assert_close(found, wanted.state)


def test_a_doubled_field_may_reuse_its_buffer_and_work_in_its_inputs():
    (z0, text, _), out = inputs(), torch.empty(6, 4)
    options = {"steps": 2, "method": "rk4", "guidance": 2.0, "cond": (text,), "null_cond": (0.0,)}
    found = flow.sample(lambda z, t, c: out.copy_(z.mul_(t.neg_()[:, None]) + c), z0, **options)
    torch.testing.assert_close(
        found, flow.sample(lambda z, t, c: c - z * t[:, None], z0, **options)
    )


@pytest.mark.parametrize("guidance", [2.0, lambda t: 1 + t])
@pytest.mark.parametrize("wrap", [lambda s: s, lambda s: lambda z, t, **cond: s(z, t, **cond)])
def test_a_student_is_not_guided_twice(guidance, wrap):
    z0, text, lengths = inputs()
    student, cond = wrap(flow.Student(field, 2.5)), {"text": text, "lengths": lengths}
    flow.sample(student, z0, steps=2, cond=cond)
    with pytest.raises(ValueError, match=r"drawn at guidance 2\.5.*twice"):
        flow.sample(student, z0, steps=2, cond=cond, null_cond={"text": 0.0}, guidance=guidance)


@pytest.mark.parametrize("null", [0.0, torch.ones(4), torch.arange(20.0).view(5, 4)])
def test_reflow_takes_the_rows_of_both_conditions(null):
    noise, text, lengths = inputs(5)
    options = {"cond": {"text": text, "lengths": lengths}, "null_cond": {"text": null}}
    options |= {"steps": 2, "guidance": lambda t: 1 + 3 * t}
    pairs = flow.reflow_pairs(field, noise, batch_size=2, **options)
    torch.testing.assert_close(pairs.samples, flow.sample(field, noise, **options).state)
    assert pairs.guidance == 2.5


@pytest.mark.parametrize("by_keyword", [False, True])
def test_a_graph_shares_each_call_s_own_lengths(real_backend, by_keyword):
    def given(text, lengths):
        return {"lengths": lengths, "text": text} if by_keyword else (text, lengths)

    z0, text, lengths, null = map(real_backend.put, (*inputs(), torch.zeros(4)))
    options = {"steps": 2, "guidance": 2.0, "method": "midpoint"}
    sampler = flow.GraphedSampler(
        field, z0, cond=given(text, lengths), null_cond=given(null, lengths), **options
    )
    null += 1
    cond = given(-text, lengths + 2)
    wanted = flow.sample(field, z0, cond=cond, null_cond=given(null, ...), **options)
    for each in (sampler, copy.deepcopy(sampler), pickle.loads(pickle.dumps(sampler))):
        torch.testing.assert_close(each(z0, cond), wanted)
    with pytest.raises(ValueError, match=r"keywords of the capture.*'words'"):
        sampler(z0, {"words": text})


@pytest.mark.skipif(sys.version_info < (3, 11), reason="exceptions have no notes")
def test_a_field_that_holds_rows_of_its_own_is_told_of_the_doubling():
    z0, text, lengths = inputs()
    options = {"steps": 1, "guidance": 2.0, "cond": (text,), "null_cond": (0.0,)}
    with pytest.raises(RuntimeError, match="null_cond doubled the batch to 6"):
        flow.sample(lambda z, t, text: field(z, t, text, lengths), z0, **options)


TEXT = torch.ones(3, 5, 2)


@pytest.mark.parametrize(
    ("cond", "null_cond", "message"),
    [
        ((), (), "null_cond is empty"),
        ((TEXT, TEXT), (0.0,), "a tuple of 1, .* a tuple of 2: give an entry for each"),
        ({"text": TEXT}, (0.0,), "give a dict"),
        ((TEXT,), (None,), r"null_cond\[0\], NoneType None, .* give a tensor"),
        ((TEXT,), (torch.ones(1, 7, 2),), r"broadcast to \[3, 5, 2\], so pad"),
        ((TEXT,), (TEXT.to("meta"),), "move it from meta to cpu"),
        ((TEXT.long(),), (TEXT,), "truncated"),
        ((TEXT.transpose(0, 1),), (0.0,), "first dimension of 3 or 1"),
        ((["a", "b", "c"],), (["", ""],), "one value, or a list of 3"),
        ((np.ones(3),), (...,), "ndarray.* a tensor"),
        ({"drop": False}, {"drop": True}, r"null_cond\['drop'\], bool True.* pass uncond"),
        (({"text": TEXT},), ({"uncond": True},), r"null_cond\[0\] has the key 'uncond'"),
    ],
)
def test_what_cannot_be_joined_is_named(cond, null_cond, message):
    with pytest.raises(ValueError, match=message):
        calls_of(cond, null_cond=null_cond)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"uncond": field, "guidance": 1.0}, ValueError, "null_cond replaces uncond"),
        ({"null_cond": TEXT}, TypeError, r"null_cond must be a tuple.*null_cond=\(c,\)"),
        ({"null_cond": None, "guidance": math.cos}, ValueError, "needs uncond.* or null_cond"),
        ({"guidance": lambda t: math.inf}, ValueError, r"guidance\(t\) must be finite, got inf"),
        ({"guidance": lambda t: None}, TypeError, r"guidance\(t\) must be a float or a tensor"),
        ({"guidance": "2"}, TypeError, "guidance must be a float or a tensor, got str"),
    ],
)
def test_bad_guidance_is_named(options, error, message):
    with pytest.raises(error, match=message):
        calls_of((TEXT,), **{"null_cond": (0.0,)} | options)
