"""What the tests of compressors share."""

import numpy as np

import fedjax_core as fc


def first_round(factory, value_type, values, *weights):
    process = factory.create(value_type, *["float32" for _ in weights])
    return process.next(process.initialize(), values, *weights)


def assert_nothing_is_lost(error_feedback, rounds):
    """What was sent and what is still owed add up to the values, given by round and client."""
    rounds = np.float32(rounds)
    process = error_feedback.create(fc.type_of(rounds[0, 0]), population=rounds.shape[1])
    state, sent = process.initialize(), 0

    for values in rounds:
        state, result, _ = process.next(state, fc.ClientValues(values))
        sent += result

    assert np.abs(state["residuals"]).max() > 0.1
    np.testing.assert_allclose(sent + state["residuals"].sum(0), rounds.sum((0, 1)), atol=1e-5)
