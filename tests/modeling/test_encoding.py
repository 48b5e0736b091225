import math

import pytest
import torch
from helpers import close, gap, shake, us
from torch.nn import functional as F

from hf_timestamp import TimestampConfig
from hf_timestamp.modeling.time_encoding import PAPER_BANDS, SpectralDense, TimeEncoding, reset_module
from hf_timestamp.modeling.time_rope import SirenAngles, siren_offset

FIRST, LAST, DAY = us("2015-01-01"), us("2020-01-01"), 86_400 * 10**6
TIMES = torch.tensor([us(t) for t in ("2015-01-01", "2016-03-04T05:06:07", "2019-12-31", "2024-06-01")])


def build(kind=TimeEncoding, **settings):
    torch.manual_seed(0)
    config = TimestampConfig(origin_us=FIRST, range_us=LAST - FIRST, rope_pairs=8, **settings)
    return kind(config).apply(reset_module).eval()


@pytest.mark.parametrize("preset", ["paper000", "paper002"])
def test_presets_follow_the_papers_formulas(preset):
    encoding = shake(build(encoding=preset))
    encoding.bank.log_frequency.data.clamp_(max=0)  # faster still, and two float64 routes to the phase disagree
    w = {name: value.double() for name, value in encoding.state_dict().items()}

    def linear(name, x, scale=1.0):
        return x @ (w[f"{name}.weight"] / scale).T + w[f"{name}.bias"]

    def norm(name, x):
        return F.layer_norm(x, (64,), w[f"{name}.weight"], w[f"{name}.bias"])

    tau, delta = TIMES.double()[:, None] / 1e6, (LAST - FIRST) / 1e6
    tau_norm = (tau - FIRST / 1e6) / (delta + 1e-8)
    trend_input, periodic_input = (tau_norm, tau_norm * delta) if preset == "paper000" else (tau / 86_400, tau)
    u = norm("trend_norm", linear("trend_out", F.gelu(linear("trend_in", trend_input)))) * 0.1
    freqs = w["bank.log_frequency"].exp() * w["bank.frequency_scale"]
    v = norm("periodic_norm", torch.sin(periodic_input * freqs + w["bank.phase"]))
    sigma = torch.linalg.matrix_norm(w["gate_in.weight"], 2)
    g = linear("gate_out", F.gelu(linear("gate_in", torch.cat([u, v], -1), sigma))).softmax(-1)
    close(encoding(TIMES).double(), g[:, :1] * u + g[:, 1:] * v)


def test_paper_preset_starts_as_written():
    encoding = build(encoding="paper000")
    for band, (low, high) in zip(encoding.bank.log_frequency.chunk(4), PAPER_BANDS, strict=True):
        assert low <= band.min() < band.max() <= high
    assert encoding.bank.frequency_scale == 1
    assert 0 < encoding.trend_in.weight.abs().max() <= 1e-5
    assert not torch.equal(encoding.train()(TIMES), encoding(TIMES))  # dropout


def test_the_gate_sends_no_gradient_to_the_pathways():
    encoding = shake(build())
    encoding.gate(encoding.trend(TIMES, dropout=False), encoding.periodic(TIMES))[:, 0].sum().backward()
    assert {name.split(".")[0] for name, p in encoding.named_parameters() if p.grad is not None} == {
        "gate_in",
        "gate_out",
    }


@pytest.mark.parametrize("seed", range(5))
def test_spectral_norm_matches_the_svd_in_value_and_gradient(seed):
    torch.manual_seed(seed)
    layer, x = SpectralDense(16, 32), torch.randn(4, 16)
    expected = F.linear(x, layer.weight / torch.linalg.matrix_norm(layer.weight, 2), layer.bias)
    close(layer(x), expected)
    close(*(torch.autograd.grad(y.square().sum(), layer.weight)[0] for y in (layer(x), expected)), 1e-3)


def test_outside_the_range_drift_holds_and_cycles_run_on():
    encoding = shake(build(cycles_seconds=[86_400.0]))
    encoding.bank.log_frequency.data.zero_()
    for edge, far in ((LAST, us("2500-01-01")), (FIRST, us("1565-01-01"))):
        at_edge, same_hour, other_hour = encoding(torch.tensor([edge, far, far + DAY // 3]))
        close(same_hour, at_edge)
        assert gap(other_hour, at_edge) > 0.1


def test_a_frequency_step_moves_no_phase_far():
    bank = build(cycles_seconds=[60.0]).bank
    before = bank(TIMES[:3], TIMES[:3])
    bank.log_frequency.data += 0.01
    assert 0 < gap(bank(TIMES[:3], TIMES[:3]), before) < 0.03


def test_siren_rope_follows_the_paper():
    angles = build(SirenAngles, angles="paper003", cycles_seconds=[86_400.0, 604_800.0])
    assert torch.equal(angles.omega, torch.full((8,), math.pi)) and angles.lambda_minus_one == 0
    shake(angles)
    seconds = TIMES.double() / 1e6
    day, week = 2 * math.pi * seconds / 86_400, 2 * math.pi * seconds / 604_800
    t = torch.stack([day.cos(), day.sin(), week.cos(), week.sin(), (TIMES - FIRST) / (LAST - FIRST)], -1).float()
    siren = torch.sin(10 * angles.siren[1](torch.sin(10 * angles.siren[0](t))))
    f = siren @ angles.head.weight[:, :64].T + angles.relu(t) @ angles.head.weight[:, 64:].T + angles.head.bias
    p, theta, lam = torch.arange(4), 10_000 ** (-torch.arange(8) / 8), 1 + angles.lambda_minus_one
    offset = siren_offset(*angles(TIMES, torch.ones(4, dtype=torch.bool)), p, theta)
    close(offset + p[:, None] * theta, f * angles.omega + p[:, None] * theta * lam)
