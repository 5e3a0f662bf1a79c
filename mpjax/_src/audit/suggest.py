"""Spelling few rules that move some modules, and no others, to fp32, or from fp8 to bf16."""

import dataclasses
import fnmatch
import glob
import re
from collections.abc import Iterable, Iterator, Sequence

import jax.numpy as jnp

from mpjax._src.audit.sites import Site, Source
from mpjax._src.policy import PRESETS, PolicyWithOptions, get_policy, spelling
from mpjax._src.util.dtypes import HALF

# Once something overflows, a module this close to the limit is next on another batch.
WANTED_HEADROOM = 2.0


def at_risk(sites: Sequence[Site]) -> list[Site]:
    halves = [site for site in sites if site.dtype in HALF]
    if all(site.headroom >= 1 for site in halves):
        return []
    return [site for site in halves if site.headroom < WANTED_HEADROOM]


def against_overflow(sites: Sequence[Site]) -> dict[str, str]:
    return moving([site.source for site in at_risk(sites) if site.takes_a_rule], sites)


def moving(sources: Iterable[Source], sites: Sequence[Site]) -> dict[str, str]:
    """Rules for the modules of these sources, which leave all other sites as they are."""
    as_stored = {site.name for site in sites if site.is_half_as_stored}
    # A module that needs fp32 gets it, though its quantised matmuls need only bf16.
    in_order = sorted(sources, key=lambda source: not source.is_quantized)
    moved = {each.name: _spelled(_raised(each, each.name in as_stored)) for each in in_order}
    safe = [site for site in sites if site.matmul and site.region.path and site.name not in moved]
    # A rule on a module reaches its submodules too.
    ruled = (site.name for site in safe if site.takes_a_rule or site.reason is None)
    spared = {path for name in ruled for path in _lineage(name)}
    rules = {}
    for policy in dict.fromkeys(moved.values()):
        paths = [path for path in moved if moved[path] == policy]
        rules.update(dict.fromkeys(_covering(paths, (spared | set(moved)) - set(paths)), policy))
    for pattern in list(rules):
        below = {
            site.region.policy for site in safe if fnmatch.fnmatchcase(site.name, pattern + "/*")
        }
        if len(below) == 1 and (kept := below.pop()).compute_dtype in HALF:
            rules[pattern + "/*"] = _spelled(kept)
    return rules


def _covering(paths: list[str], spared: set[str]) -> Iterator[str]:
    uncovered = paths
    while uncovered:
        patterns = (p for p in _patterns(uncovered[0], paths) if not _matching(p, spared))
        best = max(patterns, key=lambda pattern: len(_matching(pattern, uncovered)))
        uncovered = [path for path in uncovered if not fnmatch.fnmatchcase(path, best)]
        yield best


def _raised(source: Source, widens: bool) -> PolicyWithOptions:
    """Only matmuls that are half as stored need `params=keep` undone."""
    policy = source.policy
    if source.is_quantized:
        return dataclasses.replace(policy, format=None)
    keeps = policy.param_dtype is None and not widens
    own = None if keeps else jnp.float32
    return PolicyWithOptions(own, jnp.float32, own)


def _spelled(policy: PolicyWithOptions) -> str:
    text = spelling(policy)
    for preset in ("float32", *PRESETS):
        if text.startswith(start := spelling(get_policy(preset))):
            return preset + text.removeprefix(start)
    return text


def _lineage(path: str) -> Iterator[str]:
    names = path.split("/")
    return ("/".join(names[: end + 1]) for end in range(len(names)))


def _matching(pattern: str, paths: Sequence[str] | set[str]) -> list[str]:
    return [path for path in paths if fnmatch.fnmatchcase(path, pattern)]


def _patterns(path: str, risky: Sequence[str]) -> Iterator[str]:
    """Patterns that match `path`, the plainest first."""
    yield glob.escape(path)
    names = glob.escape(path).split("/")
    for start in reversed(range(1, len(names))):
        yield re.sub(r"\d+", "*", "/".join(["*", *names[start:]]))
    yield re.sub(r"\d+", "*", glob.escape(path))
    for digit in re.finditer(r"\d(?!\d)", path):
        before, after = path[: digit.start()], path[digit.end() :]
        siblings = "".join(d for d in "0123456789" if before + d + after in risky)
        yield f"{glob.escape(before)}[{siblings}]{glob.escape(after)}"
    for end in reversed(range(1, len(names))):
        yield "/".join([*names[:end], "*"])
