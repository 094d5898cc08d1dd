"""Changes to the test frameworks for which they have no hook."""

from __future__ import annotations

import functools
import inspect
import unittest
from typing import Any, Callable

__tracebackhide__ = True  # for pytest


def around(owner: Any, method: str, hook: Callable[..., Any]) -> None:
    """Has the hook called in the method's place. It gets the method itself, before its arguments."""
    original = getattr(owner, method)
    setattr(owner, method, lambda *arguments, **options: hook(original, *arguments, **options))


def fail_bodies_that_never_run() -> None:
    """unittest passes a test with `yield`, or with `async def` in a plain TestCase, although a call runs none of it."""
    around(unittest.TestCase, "_callTestMethod", _call_test_method)
    around(unittest.TestCase, "__call__", _call_test)


def _call_test_method(original: Any, test: Any, method: Any) -> None:
    @functools.wraps(method)
    def checked() -> Any:
        returned = method()
        if inspect.iscoroutine(returned):
            returned.close()
            test.fail("its body never ran: an `async def` test needs a class such as IsolatedAsyncioTestCase")
        if inspect.isgenerator(returned) or inspect.isasyncgen(returned):
            test.fail("its body never ran, because it has a `yield`")
        return returned

    original(test, checked)


def _call_test(original: Any, test: Any, *arguments: Any, **options: Any) -> Any:
    """IsolatedAsyncioTestCase calls its tests in a way of its own. Importing it here would load asyncio."""
    method = getattr(test, test._testMethodName, None)
    has_yield = inspect.isgeneratorfunction(method) or inspect.isasyncgenfunction(method)
    if has_yield and hasattr(test, "asyncSetUp"):
        test._callTestMethod = functools.partial(unittest.TestCase._callTestMethod, test)  # type: ignore[attr-defined]
    return original(test, *arguments, **options)
