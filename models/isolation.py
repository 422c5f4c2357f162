"""Preparing a user's classifier for evaluation: what can't be honored is refused, and its modules are restored."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from rejectbench.errors import BadInput
from rejectbench.models.classifier import Classifier
from rejectbench.models.inputs import to_float_inputs
from rejectbench.models.module_state import adopt_called_modules, preserve_state, use_eval_mode
from rejectbench.models.outputs import class_scores
from rejectbench.models.rules import Reading, best_score
from rejectbench.models.seeding import fork_seeded_rng

# Evaluation doesn't go through these methods, so overriding one would have no effect on the results.
_BYPASSED_METHODS = ("forward", "__call__", "scores", "predict")
_PROBE_COUNT = 3


@contextmanager
def isolate_classifier(classifier: Classifier, examples: Tensor) -> Iterator[Classifier]:
    """Yield a classifier that shares the modules of `classifier`, and restore those afterwards.

    Every module that it calls is a submodule, and every forward pass starts from the buffers' current values.
    examples: converted inputs.
    """
    _check_methods(classifier)
    x = to_float_inputs(examples[torch.arange(_PROBE_COUNT) % len(examples)]).to(classifier.input_device)
    with preserve_state(classifier), use_eval_mode(classifier.children()), ExitStack() as cleanup:
        _unwrap_compiled_modules(classifier)
        isolated = classifier.replace()
        with ExitStack() as probe_cleanup, torch.no_grad(), fork_seeded_rng(0, x.device):
            probe_cleanup.enter_context(preserve_state(classifier))
            with adopt_called_modules(classifier, probe_cleanup) as called_modules:
                _check_side_outputs(classifier, classifier.network_output(x), len(x))
                _check_nested_classifiers([classifier.network, *called_modules])
                _compute_outputs(classifier, x)
        isolated.add_rule_modules(called_modules)
        for module in called_modules:
            cleanup.enter_context(preserve_state(module))
        cleanup.enter_context(use_eval_mode(isolated.children()))
        _replace_inference_tensors(isolated)
        isolated.volatile_buffers = _find_volatile_buffers(isolated, x)
        _check_stateless(isolated, x)
        yield isolated


def _check_methods(classifier: Classifier) -> None:
    for name in _BYPASSED_METHODS:
        if name in vars(classifier) or getattr(type(classifier), name) is not getattr(Classifier, name):
            raise BadInput(
                f"{type(classifier).__name__} overrides {name}, which evaluation doesn't call. "
                "Move that code into the network, or into `normalise`."
            )
    if classifier._forward_hooks or classifier._forward_pre_hooks:
        raise BadInput("The Classifier has a forward hook, which evaluation doesn't call. Register it on the network.")


def _check_nested_classifiers(roots: list[nn.Module]) -> None:
    if any(isinstance(module, Classifier) and module.active_conditions for root in roots for module in root.modules()):
        raise BadInput(
            "The network contains a Classifier, whose reject rule would be lost. Put the other layers inside it: "
            "classifier.replace(network=nn.Sequential(preprocessing, classifier.network))."
        )


def _check_side_outputs(classifier: Classifier, output: object, batch_size: int) -> None:
    """Refuse a second output with one value per input, unless the rule says where the confidence comes from."""
    predictions = class_scores(output, batch_size).argmax(dim=1)
    has_custom_rule = any(condition.confidence is not best_score for condition in classifier.conditions)
    if has_custom_rule or classifier.detector is not None or classifier.reject_column is not None:
        return
    for key, value in _list_outputs(output):
        if not isinstance(value, Tensor) or value.shape not in ((batch_size,), (batch_size, 1)):
            continue
        if not (value.dtype == predictions.dtype and torch.equal(value.flatten(), predictions)):
            raise BadInput(
                f"The network's output {key!r} has one value per input, and would be ignored. If it is the confidence, "
                f"give Classifier(network, threshold, detector=lambda x: network(x)[{key!r}]); else don't return it."
            )


def _list_outputs(output: object) -> list[tuple[object, object]]:
    if isinstance(output, tuple | list):
        return list(enumerate(output))
    return list((output if isinstance(output, Mapping) else getattr(output, "__dict__", {})).items())


@torch.no_grad()
def _compute_outputs(classifier: Classifier, x: Tensor) -> Tensor:
    """Return the reading and every condition's confidence, with the global generators seeded."""
    with fork_seeded_rng(0, x.device):
        reading: Reading = classifier.read(x)
        for condition in classifier.conditions:
            if isinstance(condition.threshold, tuple) and len(condition.threshold) != reading.scores.shape[1]:
                raise BadInput(f"It has {len(condition.threshold)} thresholds for {reading.scores.shape[1]} classes.")
        predictions = reading.scores.argmax(dim=1)
        confidences = [condition.measure(reading, predictions) for condition in classifier.conditions]
    return torch.column_stack([*reading, *confidences]).nan_to_num(0, 0, 0)


def _unwrap_compiled_modules(root: nn.Module) -> None:
    """Attacks use many batch sizes and gradient modes, and each would compile the module again."""
    for name, child in root.named_children():
        if "_orig_mod" in child._modules:
            root._modules[name] = child._modules["_orig_mod"]
        _unwrap_compiled_modules(child)


def _replace_inference_tensors(classifier: Classifier) -> None:
    """Tensors that were created under `torch.inference_mode` can't take part in a backward pass."""
    for module in classifier.modules():
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if tensor.is_inference():
                setattr(
                    module, name, nn.Parameter(tensor.clone(), False) if name in module._parameters else tensor.clone()
                )


def _find_volatile_buffers(classifier: Classifier, x: Tensor) -> list[tuple[nn.Module, str]]:
    initial_values = {
        (module, name): buffer.clone()
        for module in classifier.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if buffer.layout == torch.strided and not isinstance(module, torch.jit.ScriptModule)
    }
    with preserve_state(classifier):
        _compute_outputs(classifier, x)
        return [key for key, value in initial_values.items() if not torch.equal(getattr(*key), value)]


def _check_stateless(classifier: Classifier, x: Tensor) -> None:
    """Refuse a model whose output depends on earlier calls. A private generator isn't restored, and so passes."""

    def compute_after(history: list[Tensor]) -> Tensor | None:
        with preserve_state(classifier):
            for earlier_inputs in history:
                _compute_outputs(classifier, earlier_inputs)
            try:
                return _compute_outputs(classifier, x)
            except (RuntimeError, BadInput):
                if not history:
                    raise
                return None

    def is_close(first: Tensor | None, second: Tensor | None) -> bool:
        if first is None or second is None:
            return first is second
        return bool((first - second).abs().max() <= 1e-5 * first.abs().max())

    initial = compute_after([])
    for history in ([1 - x], [1 - x[:2]]):
        later = compute_after(history)
        if (
            not is_close(initial, later)
            and is_close(initial, compute_after([]))
            and is_close(later, compute_after(history))
        ):
            raise BadInput(
                "The model is stateful: its output depends on earlier calls. Reset its state at the start of forward."
            )
