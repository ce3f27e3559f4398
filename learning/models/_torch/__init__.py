"""The adapter for PyTorch: `torch.export` records the module, and a table turns that into JAX."""

from typing import Any

import jax
from jax import Array
from jax.typing import DTypeLike

from fedjax_core._util._trees import any_key

from .._adapter import Arrays, BatchLoss, Library, ModuleModel, adapt
from .._paths import Names, Paths, as_names


def from_torch(
    module: Any,
    *example_inputs: Any,
    inputs: Names = "x",
    loss: BatchLoss | None = None,
    frozen: Paths = (),
    compute_dtype: DTypeLike | None = None,
) -> ModuleModel:
    """A PyTorch module as a model. Its weights have the names and layouts of its `state_dict`.

    An output with `.logits` stands for those. If the module is in training mode, a part of it that
    is in evaluation mode stays so. Otherwise it trains as after `module.train()`.

    A Python loop over time steps is unrolled, and compiles slowly if it is long. A batch with one
    value a channel, which PyTorch refuses, leaves BatchNorm's running variance as it was. The
    arguments of `torch.distributions` are not validated.

    Args:
      module: An `nn.Module`, whose present weights every run starts from. It is never changed.
      example_inputs: A batch of any size for each of `inputs`, as tensors or arrays.
      inputs: The column or columns that the module is called with, in order. One that has the name
        of an optional argument of `forward`, such as `attention_mask`, is passed as that.
      loss: As for `from_nnx`. It is written in JAX.
      frozen: As for `from_nnx`. A parameter with `requires_grad=False` is frozen too.
      compute_dtype: Such as `jnp.bfloat16`. Parameters and inputs are rounded to it, and matrix
        products and convolutions run in it, as under `torch.autocast`.
    """
    from ._modules import Snapshot, as_shapes
    from ._programs import Programs

    snapshot, names = Snapshot(module), as_names(inputs)
    # PyTorch cannot leave the batch size free in an example of one row.
    examples = [
        x.update(shape=(max(x.shape[0], 2), *x.shape[1:])) for x in as_shapes(example_inputs, names)
    ]
    programs = Programs(snapshot, names, examples[0].shape[0])
    first = programs.get(examples, training=True)
    buffers = {n: x for n, x in snapshot.buffers.items() if n in snapshot.saved | first.changed}

    def call(params: Arrays, others: Arrays, xs: list[Array], key: Array, training: bool) -> Any:
        program = programs.get(as_shapes(xs, names), training)
        outputs, changes = program.run(params, snapshot.buffers | others, xs, key)
        return outputs, others | changes

    # This finds the forms of arguments that the table refuses.
    jax.eval_shape(lambda xs: call(snapshot.parameters, buffers, xs, any_key(), True), examples)
    library = Library(
        lambda key: (dict(snapshot.parameters), dict(buffers)),
        call,
        lambda params, others: snapshot.restore(params | others),
        frozen=snapshot.frozen,
        is_outputs_first=first.is_outputs_first,
    )
    return adapt(library, inputs, loss, frozen, compute_dtype)
