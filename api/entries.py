"""`compile` and `uncompile`: put a runner in the place of a function or method, and take it out again."""

import functools
import inspect
import json
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from ..compilers.backends import BACKENDS
from ..compilers.blocks.routing import IS_IN_TWIN, CompiledMethod
from ..compilers.runtime.status import STATUS
from ..compilers.settings import Settings
from ..compilers.support.errors import UserError
from .dimensions import Dimensions, Named
from .host import Options
from .runner import Runner


class InstanceEntry(CompiledMethod):
    """A compiled method of one module, kept among that module's attributes.

    A copy of the module gets an entry of its own, for its own weights. `replaced` is what the module itself held under
    that name before, or None if it used its class's method.
    """

    # Not in `__dict__`, which `functools.wraps` copies into the wrappers that other libraries put around us.
    __slots__ = ("_runner", "module", "name", "options", "replaced")

    def __init__(self, module: nn.Module, name: str, options: Options, replaced: Any = None) -> None:
        self.module = module
        self.name = name
        self.options = options
        self.replaced = replaced
        self._runner: Runner | None = None

    @property
    def runner(self) -> Runner:
        """The runner that answers the calls, made on first use."""
        if self._runner is None:
            own = _plain(getattr(type(self.module), self.name))
            function = own if self.replaced is None else _instead_of(own, self.replaced)
            self._runner = Runner(function, self.module, self.options)
        return self._runner

    def plain(self) -> Any:
        """Return the uncompiled method, bound to the module."""
        return self.replaced or types.MethodType(getattr(type(self.module), self.name), self.module)

    @property
    def __signature__(self) -> inspect.Signature:
        """The signature of the uncompiled method.

        Pipelines choose what to pass by looking at `forward`.
        """
        return inspect.signature(self.plain())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.runner(*args, **kwargs)

    def __reduce__(self) -> Any:
        return InstanceEntry, (self.module, self.name, self.options, self.replaced)


class _Kept(CompiledMethod):
    """Keeps a module's runner for a FunctionEntry. Copies of the module start without one."""

    def __init__(self, owner: "FunctionEntry", runner: Runner) -> None:
        self.owner = owner
        self.runner = runner

    def __reduce__(self) -> Any:
        return bool, ()  # a copy holds False here, which `runner_for` replaces


class FunctionEntry(CompiledMethod):
    """Stands for a function, or in a class for a method of all its instances."""

    def __init__(self, function: Callable[..., Any], options: Options, is_inherited: bool = False) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function, self.options, self.is_inherited = function, options, is_inherited
        self.is_method = next(iter(inspect.signature(function).parameters), "") == "self"
        if self.is_method and options.dimensions is not None:
            options.dimensions.require_known([function])
        self._runner = None if self.is_method else Runner(function, None, options)

    def __get__(self, instance: Any, kind: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if IS_IN_TWIN.get():
            return self.function(*args, **kwargs)
        return self._runner(*args, **kwargs) if self._runner else self.runner_for(args[0])(*args[1:], **kwargs)

    def __reduce__(self) -> Any:
        name = self.function.__qualname__  # as a decorator, we have taken the function's name
        is_decorator = getattr(sys.modules.get(self.function.__module__), name, None) is self
        return name if is_decorator else (FunctionEntry, (self.function, self.options))

    def runner_for(self, module: nn.Module) -> Runner:
        """Return this method's runner for a module, made on first use. Raise UserError if it is not a torch module."""
        if not isinstance(module, nn.Module):
            raise UserError(f"Only a torch module's methods can be compiled, and {type(module).__name__} is not one.")
        key = f"_quickstep_{self.function.__qualname__}"
        kept = vars(module).get(key)
        if not isinstance(kept, _Kept) or kept.owner is not self or kept.runner.unit.inner is not module:
            kept = vars(module)[key] = _Kept(self, Runner(self.function, module, self.options))
        return kept.runner


def compile(
    target: Any = None,
    *,
    backend: str = "auto",
    cuda_graph: bool = False,
    options: Mapping[str, Any] | None = None,
    method: str = "forward",
    dynamic: Named | None = None,
    when: bool | Callable[[], bool] = True,
    label: str = "",
    offload: bool = False,
) -> Any:
    """Compile a module (in place), a class, a method or a function, lazily. Without a target, return a decorator.

    `dynamic` names the axes that may vary, and `options` are Inductor's. Calls run eagerly while `when` is or returns
    false. `label` goes before the blocks' names in messages. `offload` keeps the blocks' weights in CPU memory between
    their calls. Raise UserError for a wrong backend, option, `dynamic` or target.
    """
    backend = backend.strip().lower()
    if backend not in ("auto", *BACKENDS):
        raise UserError(f"There is no backend {backend!r}. Choose auto, {', '.join(BACKENDS)}.")
    settings = Settings(backend, cuda_graph, options=_inductor_options(options or {}))
    chosen = Options(settings, None if dynamic is None else Dimensions(dynamic), when, label, offload)
    decorator = functools.partial(install, name=method, options=chosen)
    return decorator if target is None else decorator(target)


def install(target: Any, name: str, options: Options) -> Any:
    """Compile a module's or a class's method `name` in place and return the target, or return a function's entry.

    A bound method counts as a function. Raise UserError if the target can't be compiled.
    """
    if isinstance(target, types.MethodType) and isinstance(target.__self__, nn.Module):
        return InstanceEntry(target.__self__, target.__name__, options)
    is_class = isinstance(target, type) and issubclass(target, nn.Module)
    if not is_class and not isinstance(target, nn.Module):
        target = _plain(target)
        if not isinstance(target, types.FunctionType):
            raise UserError(
                f"A module, a module's class, a method or a function can be compiled, but not {target!r:.80}."
            )
        return FunctionEntry(target, options)
    if not callable(getattr(target if is_class else type(target), name, None)):
        raise UserError(f"{getattr(target, '__name__', type(target).__name__)} has no method {name!r}.")
    if name == "forward" and hasattr(target, "decode"):
        STATUS.note('Only forward is compiled. A pipeline calls a VAE\'s decode, so pass method="decode" for that.')
    if (
        name == "forward"
        and hasattr(target, "generate")
        and getattr(getattr(target, "config", None), "is_encoder_decoder", False)
    ):
        STATUS.note('Only forward is compiled. generate() calls an encoder outside it, so pass method="generate".')
    present = vars(target).get(name)
    if is_class:
        is_inherited = present is None or getattr(present, "is_inherited", False)
        setattr(target, name, FunctionEntry(_plain(getattr(target, name)), options, is_inherited))
    else:
        replaced = present.replaced if isinstance(present, InstanceEntry) else present
        entry = InstanceEntry(target, name, options, replaced)
        entry.runner  # noqa: B018  (a wrong name in `dynamic` fails here, with the module unchanged)
        vars(target)[name] = entry
    return target


def uncompile(target: Any) -> Any:
    """Undo `compile`, and return the plain module, class, method or function.

    A module or class is changed in place, in all its own compiled methods. Its submodules are not, and offloaded
    weights are not moved back.
    """
    if isinstance(target, InstanceEntry | FunctionEntry):
        return target.plain() if isinstance(target, InstanceEntry) else target.function
    for name, entry in list(vars(target).items()):
        if isinstance(entry, CompiledMethod):
            delattr(target, name)
        if isinstance(entry, FunctionEntry) and not entry.is_inherited:
            setattr(target, name, entry.function)
        elif isinstance(entry, InstanceEntry) and (entry.replaced is not None or name != entry.name):
            vars(target)[name] = entry.plain()  # under another name, a hook has put it aside and still calls it
    return target


def runner_of(module: nn.Module, name: str) -> Runner | None:
    """Return the runner of a module's method, or None if it is compiled in neither the module nor its class."""
    for entry in vars(module).values():
        if isinstance(entry, InstanceEntry) and entry.name == name:
            return entry.runner
    shared = getattr(type(module), name, None)
    return shared.runner_for(module) if isinstance(shared, FunctionEntry) else None


def _plain(function: Any) -> Any:
    """Return the function that a `FunctionEntry` stands for. Anything else is returned as it is."""
    return function.function if isinstance(function, FunctionEntry) else function


def _instead_of(own: Callable[..., Any], replaced: Callable[..., Any]) -> Callable[..., Any]:
    """Return a method with the name and signature of `own` that calls `replaced`, which is already bound."""

    @functools.wraps(own)
    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return replaced(*args, **kwargs)

    return method


def _inductor_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of the options as JSON data. Raise UserError if one is unknown to Inductor, or not plain data."""
    if not options:
        return {}
    from torch._inductor import list_options

    if unknown := set(options) - set(list_options()):
        raise UserError(f"Inductor has no option {', '.join(sorted(unknown))}. See torch._inductor.list_options().")
    try:
        return json.loads(json.dumps(dict(options)))  # type: ignore[no-any-return]
    except TypeError as error:
        raise UserError(f"Inductor options are part of the cache's key, and so must be plain data: {error}.") from error
