"""Every rule. To add one, write a function under `@rule` in one of these modules, and name it in docs/lint.md."""

from fallback_ladder.deploy.lint.finding import Rule
from fallback_ladder.deploy.lint.rules import (
    class_machines,
    class_order,
    class_settings,
    fit,
    general,
    karpenter,
    policies,
    recovery,
    steering,
)

_FAMILIES = "GCWKP"  # general, ComputeClasses, workloads, Karpenter, policies

_MODULES = (general, class_machines, class_order, class_settings, steering, fit, recovery, karpenter, policies)
_FOUND = [value for module in _MODULES for value in vars(module).values() if isinstance(value, Rule)]

RULES = {rule.id: rule for rule in sorted(_FOUND, key=lambda rule: (_FAMILIES.index(rule.id[0]), rule.id))}
