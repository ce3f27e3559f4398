"""A sampler of one's own: clients in four time zones, each of which is awake in its own rounds."""

import dataclasses

import optax

from fedjax_core import aggregators, learning


@dataclasses.dataclass
class TimeZones(learning.Sampler):
    """Invites each client that is awake with the chance `rate`. A client's id gives its zone."""

    zones: int
    rate: float

    def sample(self, context):
        ids = context.data.client_ids
        awake = ids[ids % self.zones == context.round % self.zones]
        return awake[context.generator.random(len(awake)) < self.rate]

    def accountant(self, aggregator, population, clients_per_round):
        # Each client joins on its own, with a chance of at most `rate`, as in Poisson sampling.
        return aggregators.PrivacyAccountant(aggregator, sampling_rate=self.rate)


def main():
    train = learning.data.partition_iid(learning.data.load("digits"), 40)
    private = aggregators.DifferentiallyPrivateFactory.gaussian_fixed(2.0, 5, clip=1.0)
    process = learning.fed_avg(
        learning.models.linear((8, 8), 10), optax.sgd(0.5), aggregator=private
    )
    sampler = TimeZones(zones=4, rate=0.5)
    return learning.simulate(process, train, rounds=8, sampling=sampler, delta=1e-5, progress=False)


if __name__ == "__main__":
    run = main()
    for number, cohort in enumerate(run.cohorts, 1):
        print(f"Round {number}: clients {cohort}")
    print(run.privacy)
