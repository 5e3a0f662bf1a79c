"""Haiku, whose modules exist only inside a transformed function."""

import haiku as hk
import jmp

from mpjax import _rules
from mpjax._compat import haiku_internals
from mpjax._frameworks import Adapter, Loan
from mpjax._haiku import methods, wrap
from mpjax._haiku.loan import FrameLoan
from mpjax._rules import Carried, RulesLike
from mpjax._subclasses import class_of
from mpjax._trees import Args


class Haiku(Adapter):
    name = "a transformed Haiku function"
    carried_by = staticmethod(wrap.carried_by)
    marking_paths = staticmethod(methods.intercepting)

    def owns(self, model: object) -> bool:
        return isinstance(model, wrap.TRANSFORMED) or issubclass(class_of(model), hk.Module)

    def with_policy(self, model: object, policy: jmp.Policy, rules: RulesLike | None) -> object:
        if not isinstance(model, wrap.TRANSFORMED):
            raise TypeError(
                "with_policy takes what hk.transform returns, not a Haiku module. Wrap that, and "
                "name this module in a rule: with_policy(hk.transform(f), policy, "
                "rules={hk.Linear: 'float32'})."
            )
        return wrap.with_policy(model, Carried(policy, _rules.parse_rules(rules, (hk.Module,))))

    def loan(self, inputs: Args, policy: jmp.Policy | None, *, is_traced: bool) -> Loan:
        return FrameLoan() if is_traced and haiku_internals.running_transform() else Loan()


ADAPTERS = (Haiku(),)
