import random

from tsrun.scheduler import Scheduler, Sequence


def test_random_loads_never_share_or_leak_a_page():
    rng = random.Random(0)
    for _ in range(30):
        scheduler = Scheduler(page_tokens=4, page_capacity=20, max_tokens=16, max_sequences=3)
        sequences = [Sequence([1] * rng.randint(1, 40), rng.randint(1, 20), stop_ids={0}) for _ in range(8)]
        scheduler.waiting.extend(sequences)
        while scheduler.waiting or scheduler.running:
            scheduler.admit()
            step, sampled = scheduler.plan()
            assert 0 < len(step.tokens) <= 16
            assert len(set(step.slots)) == len(step.slots)
            held = [page for sequence in scheduler.running for page in sequence.pages]
            assert len(set(held)) == len(held)
            for sequence in sampled:
                scheduler.record(sequence, rng.randrange(20))
            if rng.random() < 0.05:
                scheduler.finish(rng.choice(sequences), "cancelled")
        assert {sequence.finish_reason for sequence in sequences} <= {"stop", "length", "cancelled"}
        scheduler.grow([], 80)  # every page is free again
