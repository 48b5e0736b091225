"""The flags, and the settings that they give."""

import inspect

import pytest

from hf_timestamp import add_timestamps
from hf_timestamp.cli.main import build_parser, main
from hf_timestamp.cli.train import read_settings
from hf_timestamp.settings import RunSettings

REQUIRED = {"train": "--model m --output-dir o --data d", "compare": "--model m --output-dir o --data d", "demo": ""}


def settings_of(command, flags=""):
    return read_settings(build_parser().parse_args(f"{command} {REQUIRED[command]} {flags}".split()))


def test_no_flags_give_the_defaults_of_python():
    assert settings_of("train") == RunSettings() and RunSettings().conversion_arguments() == {}
    everything = RunSettings(given=list(RunSettings().to_dict())).conversion_arguments()
    parameters = inspect.signature(add_timestamps).parameters
    assert everything == {name: parameters[name].default for name in everything} and len(everything) == 11


def test_a_flag_outranks_its_commands_default():
    assert settings_of("compare").future_fraction == 0.05
    assert settings_of("compare", "--future_fraction 0.2").future_fraction == 0.2
    assert (settings_of("demo").context_length, settings_of("demo", "--lora").lora_rank) == (128, 16)


def test_a_flag_counts_as_given_even_at_its_default():
    found = settings_of("train", "--mode embedding --cycles --time-encoding paper000").conversion_arguments()
    assert found == {"mode": "embedding", "cycles": [], "encoding": "paper000"}


@pytest.mark.parametrize(("command", "expected"), [("train", "(default: 0.0)"), ("compare", "(default: 0.05)")])
def test_help_shows_each_commands_own_default(command, expected, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert f"the newest share, kept back {expected}" in text and "where time enters (default: embedding)" in text
