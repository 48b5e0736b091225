"""The output head and its cross-entropy in one step, which never holds all the logits."""

from typing import Any

import torch
from torch import Tensor

from .vocabulary import Sampling, groups

# On a CPU, a tile of logits stays in the core's cache between the product that makes it and the steps that use it.
CPU_TILE, DEVICE_TILE = (512, 512), (2048, 32768)


class _TiledLoss(torch.autograd.Function):
    """Σ −log softmax(h·Wᵀ + b)[target]. The gradients are worked out on the way, so no logit is computed twice."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, *sample: Tensor
    ) -> Tensor:
        """`sample` is what to add to each example's logits (examples, tokens), and each state's example."""
        rows, columns = CPU_TILE if hidden.is_cpu else DEVICE_TILE
        tiles = [slice(start, start + columns) for start in range(0, len(weight), columns)]
        d_hidden, d_weight, d_bias = (
            torch.zeros_like(value, dtype=torch.float32) if needed and value is not None else None
            for value, needed in zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        )
        store = hidden.new_empty(len(tiles), min(rows, len(hidden)) * min(columns, len(weight)), dtype=torch.float32)
        total = store.new_zeros(())
        for start in range(0, len(hidden), rows):
            block = slice(start, start + rows)
            h, exps, peaks, sums = hidden[block], [], [], []
            for tile, memory in zip(tiles, store, strict=True):
                logits = memory[: len(h) * len(weight[tile])].view(len(h), -1)
                _product(h, weight[tile].T, logits)
                if bias is not None:
                    logits += bias[tile]
                if sample:
                    logits += sample[0][:, tile].index_select(0, sample[1][block])
                peaks.append(logits.amax(-1, keepdim=True))
                # Below e⁻⁶⁰ lie denormal numbers, on which a processor is many times slower.
                exps.append(logits.sub_(peaks[-1]).clamp_(min=-60).exp_())
                sums.append(logits.sum(-1, keepdim=True))
            log_z = (torch.stack(peaks) + torch.stack(sums).log()).logsumexp(0)
            total += (log_z[:, 0] - (h.float() * weight[targets[block]].float()).sum(-1)).sum()
            for tile, exp, share in zip(tiles, exps, (torch.stack(peaks) - log_z).exp(), strict=True):
                # The probabilities are exp × share; the share goes on the narrow side of each product.
                exp = exp.to(h.dtype)
                if d_hidden is not None:
                    d_hidden[block].addcmul_(exp @ weight[tile], share)
                if d_weight is not None:
                    d_weight[tile] += exp.T @ (h * share).to(h.dtype)
                if d_bias is not None:
                    d_bias[tile] += exp.T.float() @ share[:, 0]
        if d_hidden is not None:
            d_hidden -= weight[targets]
        if d_weight is not None:
            d_weight.index_add_(0, targets, hidden.float(), alpha=-1)
        if d_bias is not None:
            d_bias -= torch.bincount(targets, minlength=len(weight))
        ctx.save_for_backward(d_hidden, d_weight, d_bias)
        return total if bias is None else total - bias[targets].sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return (*(None if saved is None else saved * grad for saved in ctx.saved_tensors), None, None, None)


def _product(left: Tensor, right: Tensor, out: Tensor) -> None:
    if left.dtype == out.dtype:
        torch.mm(left, right, out=out)
    else:
        out.copy_(left @ right)


def has_linear_head(model: Any) -> bool:
    """Whether the logits are one product with a weight that is whole and at hand, so that `head_loss=` can be given."""
    head = model.get_output_embeddings()
    plain = model.config.plain_head and type(head) is torch.nn.Linear and not hasattr(head, "_hf_hook")
    return plain and type(head.weight) is torch.nn.Parameter


def _scored(hidden: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The states that predict a scored token, and those tokens."""
    scored = labels[:, 1:] != -100
    return hidden[:, :-1][scored], labels[:, 1:][scored]


@torch.compiler.disable
def head_scores(hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor) -> Tensor:
    """The log-probabilities (2, scored tokens) of each next token, and of the likeliest one. It takes no gradient."""
    hidden, targets = _scored(hidden, labels)
    (rows, columns), blocks = CPU_TILE if hidden.is_cpu else DEVICE_TILE, []
    for h, wanted in zip(hidden.to(weight).split(rows), targets.split(rows), strict=True):
        peaks, sums, picks = [], [], []
        for start in range(0, len(weight), columns):
            tile = slice(start, start + columns)
            logits = torch.nn.functional.linear(h, weight[tile], None if bias is None else bias[tile]).float()
            picks.append(logits.gather(1, (wanted[:, None] - start).clamp(0, logits.shape[1] - 1)))
            peaks.append(logits.amax(-1, keepdim=True))
            sums.append(logits.sub_(peaks[-1]).exp_().sum(-1, keepdim=True))
        peak = torch.cat(peaks, dim=1)
        log_z = (peak + torch.cat(sums, dim=1).log()).logsumexp(1)
        picked = torch.cat(picks, dim=1).gather(1, wanted[:, None] // columns)[:, 0]
        blocks.append(torch.stack([picked, peak.amax(1)]) - log_z)
    return torch.cat(blocks, dim=1)


@torch.compiler.disable  # a compiler would unroll every tile
def head_loss(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, sampling: Sampling | None = None
) -> Tensor:
    """The summed cross-entropy of each next token under a linear head.

    Args:
        hidden, labels: (batch, length, width) and (batch, length), with -100 where a token is not scored.
        sampling: Runs each softmax over a sample of the vocabulary.
    """
    hidden, targets = _scored(hidden, labels)
    kind = hidden.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype
    with torch.autocast(kind, enabled=False):
        if sampling is None or not len(targets):
            return _TiledLoss.apply(hidden.to(dtype), weight.to(dtype), bias, targets)
        tokens, corrections, examples = sampling.draw(hidden, weight, targets, labels[:, 1:] != -100)
        drawn, losses = weight.index_select(0, tokens).to(dtype), []
        for rows, own, columns in groups(corrections, examples):
            head = drawn.index_select(0, columns), None if bias is None else bias[tokens[columns]]
            sample = corrections[own][:, columns], examples[rows] - own.start
            wanted = torch.searchsorted(tokens[columns], targets[rows])
            losses.append(_TiledLoss.apply(hidden[rows].to(dtype), *head, wanted, *sample))
        return torch.stack(losses).sum()
