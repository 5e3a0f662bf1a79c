"""Runs the code in the README, the manual and the docstrings."""

import doctest
import pathlib
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest

import mpjax

ROOT = pathlib.Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(), {"__name__": "__main__"}
    for block in re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        lines_before = "\n" * text.count("\n", 0, block.start(1))
        exec(compile(lines_before + block[1], page, "exec"), names)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), (target, anchor)


def test_the_recipes_for_other_trainers_are_those_of_the_examples():
    """They need packages that the tests do not install, so only the examples run them."""
    examples = "".join(path.read_text() for path in (ROOT / "examples").glob("train_*.py"))
    page = (ROOT / "docs" / "frameworks.md").read_text()
    recipes = re.findall(r"^```py\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    assert len(recipes) == 2 and all(recipe in examples for recipe in recipes)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text().lower(), re.MULTILINE)
    names = re.findall(r"^::: (.*)", page.read_text(), re.MULTILINE)
    return [*names, *(re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings)]


@pytest.mark.parametrize("name", [name for name in mpjax.__all__ if name.islower()])
def test_docstring(name):
    function = getattr(mpjax, name)
    names = {"jax": jax, "jnp": jnp, "nn": nn, "optax": optax, "mpjax": mpjax, **vars(mpjax)}
    example = doctest.DocTestParser().get_doctest(function.__doc__, names, name, None, 0)
    assert example.examples, f"the docstring of {name} has no example"
    assert doctest.DocTestRunner().run(example).failed == 0


def test_the_api_page_has_every_public_name():
    page = (ROOT / "docs" / "api.md").read_text()
    assert sorted(re.findall(r"^::: mpjax\.(\w+)$", page, re.MULTILINE)) == sorted(mpjax.__all__)


def test_getting_started_lists_every_example_that_is_a_program():
    page = (ROOT / "docs" / "index.md").read_text().partition("## Examples")[2]
    programs = {x.name for x in (ROOT / "examples").glob("*.py") if "__main__" in x.read_text()}
    assert set(re.findall(r"`(\w+\.py)`", page)) == programs
