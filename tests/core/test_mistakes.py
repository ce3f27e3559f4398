"""Each common mistake is named in the user's notation, with the likely fix."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_core as fc


def train(data, params):
    return data * params.sum()


def message_of(body):
    with pytest.raises(TypeError) as caught:
        fc.federated_computation(body, "{float32}@CLIENTS", "float32[784,10]@SERVER")
    return str(caught.value)


def test_a_missing_broadcast():
    assert message_of(lambda x, w: fc.federated_map(train, (x, w))) == (
        "federated_map needs every argument at CLIENTS, but `params` is at SERVER.\n"
        "  expected: {float32[784,10]}@CLIENTS\n"
        "  got:      float32[784,10]@SERVER\n"
        "To give each client a copy, pass federated_broadcast(params)."
    )


def test_a_mean_of_integers():
    message = message_of(lambda x, w: fc.federated_mean({"x": x, "n": fc.federated_client_ids()}))
    assert "federated_mean needs floating or complex values, but `value.n` is int32." in message
    assert "got:      {<n=int32,x=float32>}@CLIENTS" in message
    assert message.endswith("astype(jnp.float32), value).")


@pytest.mark.parametrize(
    "use",
    [
        lambda x, w: x + w,
        lambda x, w: w * x,
        lambda x, w: jnp.sum(w),
        lambda x, w: jnp.dot(x, w),
        lambda x, w: jnp.asarray(w),
        lambda x, w: jnp.ones(784) @ w,
        lambda x, w: jax.nn.relu(w),
        lambda x, w: w,
        lambda x, w: w[0],
        lambda x, w: w.reshape(-1),
    ],
)
def test_a_captured_federated_value(use):
    message = message_of(lambda x, w: fc.federated_map(lambda own: use(own, w), x))
    assert "captured a federated value" in message
    assert "federated_broadcast(value)" in message


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (lambda x, w: x if x > 0 else -x, "Python `if`.*{bool}@CLIENTS(.|\n)*jnp.where"),
        (lambda x, w: x if x == 0 else -x, "Python `if`"),
        (lambda x, w: jnp.exp(x), "not an array(.|\n)*federated_map"),
        (lambda x, w: x * w, "`right` is at SERVER(.|\n)*federated_broadcast"),
        (lambda x, w: fc.federated_sum(w), "federated_sum needs its argument at CLIENTS"),
        (lambda x, w: fc.federated_broadcast(x), "aggregate it"),
        (lambda x, w: fc.federated_map(train, (x, 2.0)), r"federated_value\(params, CLIENTS\)"),
        (lambda x, w: fc.federated_map(train, x), "parameters of `train`"),
        (lambda x, w: fc.federated_map(train, {"a": x, "b": x}), "parameters' names"),
        (lambda x, w: fc.federated_map(x, train), "needs a function"),
        (lambda x, w: fc.federated_map(fc.federated_sum, x), "cannot be used in a local function"),
        (lambda x, w: fc.federated_split_key(w), r"jax\.random\.key"),
        (lambda x, w: fc.local_computation(jnp.exp)(x), r"federated_map\(exp, x\)"),
        (lambda x, w: None, "forget `return`"),
        (lambda x, y, z: x, "declares 2 types"),
    ],
)
def test_misuse_at_definition(body, words):
    with pytest.raises(TypeError, match=words):
        fc.federated_computation(body, "{float32}@CLIENTS", "float32[784,10]@SERVER")


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        (([[1, 2], [3, 4]], [1]), ValueError, "`value` has 2 clients and `weight` has 1"),
        (([[1, 2, 3]], [1]), TypeError, r"wrong shape.\n.*float32\[2\]\n.*got: +float32\[3\]"),
        (([[1, 2]], [1.5]), TypeError, "`weight` has the wrong dtype.\n.*int32\n"),
        (([[1, 2]], 1), TypeError, "`weight` needs a value for each client"),
        (([["a", "b"]], [1]), TypeError, "`value` has the wrong dtype"),
        (([[1, None]], [1]), TypeError, "`value` has the wrong type"),
        (([[1e300, 0]], [1]), ValueError, "does not fit in float32"),
        ((np.ones((1, 2)),), TypeError, r"has types for \(value, weight\)|missing"),
    ],
)
def test_bad_arguments(arguments, error, words):
    mean = fc.federated_computation(
        lambda value, weight: fc.federated_mean(value, weight),
        "{float32[2]}@CLIENTS",
        "{int32}@CLIENTS",
    )
    with pytest.raises(error, match=words):
        mean(*arguments)


@pytest.mark.parametrize(
    "call",
    [
        lambda: fc.federated_sum([1.0, 2.0]),
        lambda: fc.federated_map(jnp.exp, fc.ClientValues([1.0])),
        lambda: fc.federated_value(1, fc.SERVER),
    ],
)
def test_an_intrinsic_outside_a_computation(call):
    with pytest.raises(TypeError, match="only inside a function decorated"):
        call()


def test_an_error_in_a_local_function_shows_the_users_frames(executor):
    def helper(x):
        assert x.shape != (3,)
        return x

    def body(x):
        return fc.federated_map(lambda x: helper(x), x)

    def frames(call):
        with pytest.raises(AssertionError) as caught:
            call()
        return [entry.name for entry in caught.traceback][2:]

    late = fc.federated_computation(body, "{float32[?]}@CLIENTS")
    early = frames(lambda: fc.federated_computation(body, "{float32[3]}@CLIENTS"))

    assert frames(lambda: late([[1, 2, 3]])) == ["<lambda>", "helper"]
    assert early == ["federated_computation", "body", "<lambda>", "helper"]
