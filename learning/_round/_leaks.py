"""Checks that clients' data reaches the server's state through the aggregator alone."""

from typing import Any

import fedjax_core as fc

from ._round import Parts, receive, upload_type


def check_only_aggregator_learns(parts: Parts, state: Any, cohort: fc.ClientValues) -> None:
    """An aggregator's epsilon says nothing of what the other parts gather from the clients."""

    @fc.federated_computation
    def other_parts(state: fc.Value, cohort: fc.Value) -> Any:
        trainable = state.model_weights.trainable
        sent = parts.broadcaster.next(state.broadcaster, state.model_weights)
        worked = parts.client_work.next(state.client_work, sent.result, cohort)
        # Constants stand in for what the aggregator releases.
        aggregate = fc.constant(0, fc.at_server(upload_type(parts.client_work)))
        is_valid = fc.federated_value(True, fc.SERVER)
        kept, update, _ = receive(parts.client_work, worked.state, trainable, aggregate, is_valid)
        stepped = parts.finalizer.next(state.finalizer, trainable, update)
        upload, _, _ = worked.result
        return sent.state, kept, upload, stepped.state, stepped.result

    # A graph holds only the steps that its result needs, so those for metrics alone are gone.
    for step in other_parts.specialize(state, cohort).graph.nodes:
        signature = step.type_signature
        if _has(signature.parameter, fc.CLIENTS) and _has(signature.result, fc.SERVER):
            raise ValueError(
                f"No epsilon holds for this algorithm: a `{step.name}` outside the aggregator "
                "brings what clients send into the server's state or into other clients' updates, "
                "without noise. Send it through the aggregator, or leave `delta` out."
            )


def _has(type_: fc.Type | None, placement: Any) -> bool:
    if isinstance(type_, fc.StructType):
        return any(_has(field, placement) for field in type_)
    return isinstance(type_, fc.FederatedType) and type_.placement is placement
