"""Flash attention's path through transformers, with a stand-in for its kernels."""

from itertools import pairwise

import pytest
import torch
from helpers import close
from transformers import PreTrainedModel, modeling_flash_attention_utils

from hf_timestamp import TimestampCollator


def kernel(q, k, v, softmax_scale=None, causal=False, dropout_p=0.0):
    heads_first = (tensor.transpose(1, 2) for tensor in (q, k, v))
    output = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=causal, scale=softmax_scale)
    return output.transpose(1, 2).contiguous()


def ragged_kernel(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale=None, causal=False):
    assert cu_seqlens_q.dtype == torch.int32 and max_seqlen_q == cu_seqlens_q.diff().max()
    examples = ([tensor[None, start:stop] for tensor in (q, k, v)] for start, stop in pairwise(cu_seqlens_q))
    return torch.cat([kernel(*example, softmax_scale, causal)[0] for example in examples])


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    kernels = kernel, ragged_kernel, None, None, None
    monkeypatch.setattr(modeling_flash_attention_utils, "_lazy_imports", lambda *args, **kwargs: kernels)
    monkeypatch.setattr(modeling_flash_attention_utils, "_loaded_implementation", None)
    monkeypatch.setattr(
        PreTrainedModel, "_check_and_adjust_attn_implementation", lambda _, name, *args, **kwargs: name or "sdpa"
    )


@torch.no_grad()
def test_packed_examples_stay_apart_in_every_row(convert):
    model, processor = convert(attn_implementation="flash_attention_2")
    assert model.base_model.config._attn_implementation == "flash_attention_2" and processor.can_pack
    texts = ["the longest text of all", "short", "a second one", "third", "and a fourth"]
    batch = TimestampCollator(processor)([processor(text, str(2001 + n)) for n, text in enumerate(texts)])
    assert len(batch["input_ids"]) == 3 and (batch["position_ids"] == 0).sum() == 5
    close(model(**batch).logits, convert()[0](**batch).logits)


def test_an_unordered_model_is_refused(convert):
    with pytest.raises(ValueError, match="Flash attention cannot take"):
        convert(attn_implementation="flash_attention_2", unordered=True)
