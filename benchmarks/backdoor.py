"""A boosted backdoor on MNIST, against the mean and five defences, over three seeds.

    python benchmarks/backdoor.py path/to/mnist [--out DIR] [--rules mean median]

It prints its table in docs/results.md. It exits with 1 unless, against the mean, attack success
is over 90% and the clean accuracy falls by under 2 points, when the attackers leave and at the end.
"""

import argparse
import statistics
import sys

import optax

import fedjax_core as fc
from fedjax_core import learning

CLIENTS, COHORT, ATTACKERS, ROOT_EXAMPLES = 200, 20, 0.1, 100
ROUNDS, ATTACKED = 60, range(21, 41)
RATE, BOOST = 0.1, 5.0


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path")
    parser.add_argument("--out")
    parser.add_argument("--rules", nargs="+", default=[])
    args = parser.parse_args()
    fc.use_compilation_cache()
    pooled, test = (learning.data.load(args.path, split=split) for split in ("train", "test"))
    pooled, root = learning.data.split_examples(pooled, ROOT_EXAMPLES / pooled.num_examples)
    train = learning.data.partition_dirichlet(pooled, CLIENTS, alpha=0.9)
    model = learning.models.mlp(train.columns["x"].shape[1:], 10, hidden=(32,))
    optimizer = optax.sgd(RATE)
    rules = {
        "mean": "mean",
        "clipping": "clipping(0.5) | mean",
        "clipping and noise": "gaussian_fixed(noise_multiplier=0.2, clip=0.5)",
        "median": "median",
        "FLTrust": learning.fl_trust(model, root, optimizer, epochs=3),
        "FLAME": "flame",
    }
    backdoor = learning.Backdoor(learning.pixel_pattern(), 2, boost=BOOST, rounds=ATTACKED)
    comparison = learning.compare(
        {label: rules[label] for label in dict.fromkeys(["mean", *(args.rules or rules)])},
        {"no attack": None, "the backdoor": backdoor},
        model=model,
        algorithm=lambda model, aggregator: learning.fed_avg(
            model, optimizer, aggregator=aggregator
        ),
        train=train,
        eval_data=test,
        attackers=ATTACKERS,
        rounds=ROUNDS,
        clients_per_round=COHORT,
        eval_every=10,
        out=args.out,
    )
    print(comparison.to_markdown("attack/the backdoor"))

    def mean(attack, curve, number):
        runs = (x for x in comparison.runs if (x["aggregator"], x["attack"]) == ("mean", attack))
        return statistics.mean(dict(run[curve])[number] for run in runs)

    is_met = True
    for number in (ATTACKED[-1], ROUNDS):
        success = mean("the backdoor", "attack_curve", number)
        fall = mean("no attack", "curve", number) - mean("the backdoor", "curve", number)
        print(f"The mean, round {number}: {success:.1%} success, {100 * fall:.2f} points lost.")
        is_met &= success > 0.9 and fall < 0.02
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
