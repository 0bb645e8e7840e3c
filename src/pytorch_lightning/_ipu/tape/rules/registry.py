"""The table of rules, and the two decorators that fill it."""

from typing import Any, Callable, Dict

from ...base.calls import Arguments, Keywords
from ..protocol import RecorderProtocol

#: A rule takes the recorder, and the torch function with its name and its arguments. It returns the call's result.
Rule = Callable[[RecorderProtocol, Any, str, Arguments, Keywords], Any]
RULES: Dict[str, Rule] = {}


def rule(names: str) -> Callable[[Rule], Rule]:
    """Registers a rule for the torch functions in ``names``, which are separated by white space."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def decomposition(names: str) -> Callable[[Callable], Callable]:
    """Registers a function whose torch calls are recorded in the place of the torch functions in ``names``.

    The function takes the call's own arguments. If it returns ``NotImplemented``, the call is recorded as it is.
    """

    def register(decompose: Callable) -> Callable:
        @rule(names)
        def record_parts(recorder: RecorderProtocol, func: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
            with recorder.functions:
                result = decompose(*args, **kwargs)
            return recorder.record(func, name, args, kwargs) if result is NotImplemented else result

        return decompose

    return register
