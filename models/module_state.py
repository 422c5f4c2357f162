"""Running users' modules in eval mode, and leaving them as they were."""

import copy
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from rejectbench.models.tracing import disable_compilation


@contextmanager
def use_eval_mode(roots: Iterable[nn.Module]) -> Iterator[None]:
    """Put the modules in `roots` that are in training mode into eval mode.

    A root that is already in eval mode is left as it is: a submodule of it in training mode was set on purpose.
    """
    roots = list(roots)
    training_roots = [root for root in roots if root.training]
    if not training_roots:
        yield
        return
    modes = {module: module.training for root in roots for module in root.modules()}
    protected_modules = [module for root in roots if not root.training for module in root.modules()]
    try:
        for root in training_roots:
            _set_mode(root, False)
        _restore_modes(protected_modules, modes)
        yield
    finally:
        _restore_modes(modes, modes)


def _restore_modes(modules: Iterable[nn.Module], modes: dict[nn.Module, bool]) -> None:
    """modules: parents come before their children, since `train` also sets the children."""
    for module in modules:
        if module.training != modes[module]:
            _set_mode(module, modes[module])


def _set_mode(root: nn.Module, is_training: bool) -> None:
    """Call `train`, which a module may override: a LoRA layer merges its weights there."""
    try:
        root.train(is_training)
    except NotImplementedError:  # a `torch.export` module has its mode compiled in
        root.training = is_training
        for child in root.children():
            _set_mode(child, is_training)


@contextmanager
def preserve_state(root: nn.Module, with_parameters: bool = True) -> Iterator[None]:
    """Restore the attributes, buffers, parameters and gradients of `root` and its submodules afterwards.

    with_parameters: False skips copying the parameters' values, which costs as much as a forward pass.
    """
    modules = [module for module in root.modules() if not any(map(nn.parameter.is_lazy, module.parameters(False)))]
    namespaces = [vars(module) for module in modules]
    values = [value for namespace in namespaces for value in namespace.values()]
    containers = [*namespaces, *(value for value in values if isinstance(value, dict | list | set))]
    saved_containers = [(container, copy.copy(container)) for container in containers]
    values += [tensor for module in modules for tensor in (*module.parameters(False), *module.buffers(False))]
    tensors = {value for value in values if isinstance(value, Tensor) and value.is_leaf}
    saved_tensors = [(tensor, tensor.data, tensor.grad, tensor.requires_grad) for tensor in tensors]
    copied_tensors = [tensor for tensor in tensors if with_parameters or not isinstance(tensor, nn.Parameter)]
    saved_values = [(tensor.data, tensor.data.clone()) for tensor in copied_tensors if tensor.layout == torch.strided]
    for tensor in tensors:
        tensor.grad = None
    try:
        yield
    finally:
        for container, content in saved_containers:
            _restore_container(container, content)
        for data, value in saved_values:
            if not torch.equal(data, value):
                data.copy_(value)
        for tensor, data, gradient, requires_grad in saved_tensors:
            if tensor.layout == torch.strided and not tensor.is_quantized and not tensor.is_set_to(data):
                tensor.data = data
            tensor.grad = gradient
            if tensor.requires_grad != requires_grad:
                tensor.requires_grad_(requires_grad)


def _restore_container(container: dict | list | set, content: Any) -> None:
    if isinstance(container, list):
        container[:] = content
    elif isinstance(container, set):
        container.intersection_update(content)
        container.update(content)
    else:  # never emptied, since another thread may be using the module
        for key in container.keys() - content.keys():
            del container[key]
        for key, value in content.items():
            container[key] = value


@contextmanager
def adopt_called_modules(root: nn.Module, cleanup: ExitStack) -> Iterator[list[nn.Module]]:
    """Yield a list that collects the modules outside `root` that this thread calls, such as one in a closure.

    Each is put into eval mode before its first call, and restored by `cleanup`.
    """
    known_modules, thread_id = set(root.modules()), threading.get_ident()
    adopted_modules: list[nn.Module] = []

    def adopt_module(module: nn.Module, _: object) -> None:
        if module not in known_modules and threading.get_ident() == thread_id:
            known_modules.update(module.modules())
            adopted_modules.append(module)
            cleanup.enter_context(preserve_state(module))
            cleanup.enter_context(use_eval_mode([*root.children(), module]))

    with disable_compilation(), register_module_forward_pre_hook(adopt_module), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Using `torch.compile.* global hooks")
        yield adopted_modules
