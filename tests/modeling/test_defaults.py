"""Calls that give no time: `default_timestamp` and `default_source`. Also "now", and times outside the range."""

import warnings
from datetime import UTC, datetime

import pytest
import torch
from datasets import Dataset
from helpers import close, gap, generated, lora, saved_adapter, us
from transformers import AutoModel, AutoModelForCausalLM
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer

from hf_timestamp.cli.main import main
from hf_timestamp.modeling import time_parsing

TEXT = "The state of the Union"


def save(model, processor, folder):
    model.save_pretrained(folder)
    processor.save_pretrained(folder)


@pytest.mark.parametrize(
    "options", [{}, {"mode": "embedding", "family": "gpt2"}, {"generator": "decay", "unordered": True}]
)
@pytest.mark.parametrize("time", ["2003-05", datetime(2003, 5, 6, 7), "unknown"])
def test_a_plain_call_is_a_call_at_the_default_time_and_source(convert, tmp_path, options, time):
    model, processor = convert(**options)
    save(model, processor, tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, default_timestamp=time, default_source="bo")
    inputs = processor([TEXT, TEXT[::-1]], time, "bo", return_tensors="pt")
    close(loaded(inputs.input_ids).logits, model(**inputs).logits)
    beams = {"num_beams": 2, "max_new_tokens": 3}
    close(generated(loaded, {"inputs": inputs.input_ids}, **beams)[1], generated(model, inputs, **beams)[1])
    own = processor(TEXT, "2019", "ann", return_tensors="pt")
    close(loaded(**own).logits, model(**own).logits)


def test_defaults_are_saved_and_can_be_changed_or_cleared_on_loading(convert, tmp_path):
    model, processor = convert()
    ids = processor(TEXT, None, return_tensors="pt").input_ids
    with pytest.raises(ValueError, match="default_timestamp=.*default_source="):
        model(ids)
    save(model.set_defaults("2003", "ann"), processor, tmp_path)
    for given, event in (({}, ("2003", "ann")), ({"default_timestamp": 2019, "default_source": "bo"}, ("2019", "bo"))):
        expected = model(**processor(TEXT, *event, return_tensors="pt"), output_hidden_states=True)
        close(AutoModelForCausalLM.from_pretrained(tmp_path, **given)(ids).logits, expected.logits)
        close(
            model.get_output_embeddings()(AutoModel.from_pretrained(tmp_path, **given)(ids)[0]),
            model.backbone(**processor(TEXT, *event, return_tensors="pt")).logits,
        )
    with pytest.raises(ValueError, match="default_timestamp="):
        AutoModelForCausalLM.from_pretrained(tmp_path, default_timestamp=None).generate(ids)
    with pytest.raises(ValueError, match="default_timestamp must be a time.*'soon'"):
        AutoModelForCausalLM.from_pretrained(tmp_path, default_timestamp="soon")
    model.config.default_source = "bo"
    with pytest.raises(ValueError, match="set_defaults"):
        model(ids)


def test_an_adapter_takes_defaults_in_the_zone_and_order_of_its_training_file(convert, tmp_path):
    model, processor = convert()
    processor.time_defaults = {"timezone": "Asia/Tokyo", "date_order": "dmy"}
    adapted = saved_adapter(model, tmp_path)
    processor.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, default_timestamp="01/02/2003", default_source="bo")
    inputs = processor(TEXT, "2003-01-31 15:00Z", "bo", return_tensors="pt")
    close(loaded(inputs.input_ids).logits, adapted(**inputs).logits)


def test_a_default_in_a_zone_stays_put_from_save_to_save(convert, tmp_path):
    model, processor = convert()
    processor.time_defaults = {"timezone": "Asia/Tokyo"}
    save(model.set_defaults("2003-02-01 09:00"), processor, tmp_path)
    inputs = processor(TEXT, "2003-02-01 00:00Z", return_tensors="pt")
    close(AutoModelForCausalLM.from_pretrained(tmp_path)(inputs.input_ids).logits, model(**inputs).logits)


def test_now_is_read_at_each_call(convert, monkeypatch):
    class Clock(datetime):
        year_now = 2003

        @classmethod
        def now(cls, zone):
            return datetime(cls.year_now, 1, 1, tzinfo=zone)

    monkeypatch.setattr(time_parsing, "datetime", Clock)
    model, processor = convert()
    model.set_defaults("now")
    for Clock.year_now in (2003, 2019):
        inputs = processor(TEXT, "now", return_tensors="pt")
        assert inputs.timestamps[0, 0] == us(str(Clock.year_now))
        close(model(inputs.input_ids).logits, model(**inputs).logits)


@pytest.mark.filterwarnings("always")
def test_the_commands_take_now_and_the_saved_default(convert, tmp_path, capsys):
    model, processor = convert()
    save(model.set_defaults("2003"), processor, tmp_path)
    main(["generate", str(tmp_path), "--max-new-tokens", "1"])
    assert capsys.readouterr().out.startswith("[2003-01-01]")
    main(["generate", str(tmp_path), "--max-new-tokens", "1", "--time", "now", "now"])
    printed = capsys.readouterr()
    assert printed.out.startswith(f"[{datetime.now(UTC).year}-") and printed.err.count("outside the range") == 1


def test_a_default_cannot_stand_in_for_a_written_date(convert):
    model, processor = convert("ordinal", write_date=True)
    with pytest.raises(ValueError, match="written date.*export"):
        model.set_defaults("2003")(torch.tensor([[5, 6]]))


def test_only_a_time_outside_the_range_is_noted_and_only_once(convert):
    model, processor = convert()
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always")
        inputs = processor(["A longer text", "Hi"], ["2003", None], return_tensors="pt")
        model(**inputs | {"timestamps": inputs.timestamps * inputs.attention_mask})  # as a pipeline pads
        assert not notes
        for time in ("1863", "2030"):
            model(**processor(TEXT, time, return_tensors="pt"))
    assert len(notes) == 1
    assert "1863-01-01 is outside the range that this model was trained on, 2000-01-01 to 2020" in str(notes[0].message)


def preference_trainer(kind, model, processor, folder, **options):
    settings = {"max_steps": 2, "use_cpu": True, "bf16": False, "save_strategy": "no", "learning_rate": 1e-2}
    settings |= {"per_device_train_batch_size": 2, "disable_tqdm": True}
    rows = Dataset.from_dict({"prompt": ["It is "] * 4, "chosen": ["red"] * 4, "rejected": ["blue"] * 4})
    if kind == "dpo":
        args = DPOConfig(folder, **settings)
        return DPOTrainer(model, args=args, train_dataset=rows, processing_class=processor.tokenizer, **options)
    args = GRPOConfig(folder, num_generations=2, max_completion_length=4, **settings)

    def reward(completion_ids, **columns):
        return [float(sum(ids)) for ids in completion_ids]

    return GRPOTrainer(model, reward, args=args, train_dataset=rows, processing_class=processor.tokenizer, **options)


@pytest.mark.parametrize("kind", ["dpo", "grpo"])
def test_dpo_and_grpo_train_at_the_default_time_or_say_so(convert, tmp_path, kind):
    model, processor = convert("embedding")
    with pytest.raises(ValueError, match="DPO and GRPO.*default_timestamp"):
        preference_trainer(kind, model, processor, tmp_path, peft_config=lora()).train()

    model, processor = convert("embedding")
    model.set_defaults("2003")
    trainer = preference_trainer(kind, model, processor, tmp_path, peft_config=lora())
    with pytest.warns(UserWarning, match="get the model's default"):
        trainer.train()
    channel = model.time_channel
    assert gap(channel.modules_to_save.default.projection.weight, channel.original_module.projection.weight) > 1e-3
    assert gap(channel.modules_to_save.default.lexicon.gains, channel.original_module.lexicon.gains) > 1e-3
