"""Pickles name only what is public, and those of every release still load and run."""

import io
import os
import pathlib
import pickle
import pickletools
import re
import subprocess
import sys

import cloudpickle
import flax
import numpy as np
import pytest
from support import pickled

import mpjax

TESTS = pathlib.Path(__file__).parents[1]
RELEASES = "517f8fa", "c86c4e8", "506a5a5", "v1"  # the last is the first to use `_restore_v1`
# cloudpickle stores a class that it cannot import as its code.
BARE_CLASSES = {"linen_class", "nnx_class", "nnx_split", "equinox_class"}
NEW = [
    pytest.param(name, library, id=f"{name}-{library.__name__}")
    for name in pickled.CASES
    for library in (pickle, cloudpickle)
    if not (library is cloudpickle and name in BARE_CLASSES)
]


def load_public(data):
    """Loads a pickle, which must name something of mpjax's, and nothing private."""
    strings = [arg for _, arg, _ in pickletools.genops(data) if isinstance(arg, str)]
    assert [text for text in strings if re.fullmatch(r"(mpjax\.|jmp)[\w.]*", text)] == []
    names = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            names.update([name] if module == "mpjax" else [])
            return super().find_class(module, name)

    loaded = Recorder(io.BytesIO(data)).load()
    assert names and names <= {*mpjax.__all__, "_restore_v1"}
    return loaded


def assert_runs_as_new(name, loaded):
    """The tolerance is far below the rounding of a half dtype, so the policies must agree."""
    make, run = pickled.CASES[name]
    np.testing.assert_allclose(run(loaded), run(make()), rtol=0, atol=1e-6)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("name", "library"), NEW)
def test_a_new_pickle_names_only_what_is_public(name, library):
    assert_runs_as_new(name, load_public(library.dumps(pickled.CASES[name][0]())))


def test_a_policy_is_stored_as_its_string():
    assert b"p=float32,c=float16,o=float32" in pickle.dumps(pickled.linen())


def test_a_report_keeps_all_its_parts():
    report = pickled.full_report()
    assert report.loops and report.choices and report.attention and report.passes
    copy = pickle.loads(pickle.dumps(report))
    assert copy.to_dict() == report.to_dict()
    assert vars(copy.attention[0]) == vars(report.attention[0])


@pytest.mark.slow
@pytest.mark.parametrize("library", [pickle, cloudpickle])
def test_new_pickles_run_in_a_fresh_process(library, tmp_path):
    stored = {}
    for name, (make, run) in pickled.CASES.items():
        stored[name] = library.dumps(make()), np.asarray(run(make()))
    (tmp_path / "stored").write_bytes(pickle.dumps(stored))
    code = """
import pickle, sys, numpy as np
with open(sys.argv[1], "rb") as file:
    stored = pickle.load(file)
for name, (data, expected) in stored.items():
    loaded = pickle.loads(data)
    from support import pickled
    np.testing.assert_array_equal(pickled.CASES[name][1](loaded), expected, err_msg=name)
"""
    command = [sys.executable, "-c", code, tmp_path / "stored"]
    path = os.pathsep.join([str(pathlib.Path(mpjax.__file__).parents[1]), str(TESTS)])
    subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, check=True)


def old_pickles():
    """Written by `support.pickled`, with each release. Never write them again: migrate."""
    for release in RELEASES:
        stored = pickle.loads((TESTS / "data" / f"objects_{release}.pickle").read_bytes())
        for name, forms in stored.items():
            yield pytest.param(name, forms, id=f"{release}-{name}")


@pytest.mark.sampled(3)
@pytest.mark.skipif(flax.__version__ != "0.12.12", reason="they hold objects of flax 0.12.12")
@pytest.mark.parametrize(("name", "forms"), list(old_pickles()))
def test_a_pickle_of_an_earlier_release_runs_and_can_be_stored_again(name, forms):
    for data in forms:
        loaded = pickle.loads(data)
        for each in [loaded, load_public(pickle.dumps(loaded))]:
            if name.endswith("report"):  # whose figures are those of its own release
                assert 0 < pickled.read(each) <= 1
            else:
                assert_runs_as_new(name, each)
