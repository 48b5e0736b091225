import os

import datasets
import pytest
import torch
from helpers import add_timestamps_with_weights, posts, save_backbone

from hf_timestamp import load_corpus

torch.set_num_threads(1)
datasets.disable_progress_bars()


@pytest.fixture(scope="session", autouse=True)
def private_caches(tmp_path_factory):
    folder = tmp_path_factory.mktemp("caches")
    datasets.config.HF_DATASETS_CACHE = os.environ["HF_DATASETS_CACHE"] = str(folder / "datasets")
    os.environ["HF_MODULES_CACHE"] = str(folder / "modules")


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    """The folder of a tiny random model of a family."""
    root = tmp_path_factory.mktemp("backbones")

    def folder(family="llama"):
        if not (root / family).exists():
            save_backbone(family, root / family)
        return str(root / family)

    return folder


@pytest.fixture
def convert(backbone):
    """A converted model whose time weights are not zero, and its processor."""
    return lambda mode="both", family="llama", **options: add_timestamps_with_weights(backbone(family), mode, **options)


@pytest.fixture(scope="session")
def posts_csv(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "posts.csv"
    posts().to_csv(path, index=False)
    return str(path)


@pytest.fixture(scope="session")
def corpus():
    return load_corpus(posts(), source="author")
