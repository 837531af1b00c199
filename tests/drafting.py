"""Watching what an artifact's draft guesses."""

from tsrun.speculation.planner import Proposal

GREEDY = {"temperature": 0, "ignore_eos": True, "prefix_cache": False}


def always_draft(model, length):
    """Makes each step verify the draft model's guesses, and gives the list that gets (tokens so far, guesses)."""
    speculator, made = model.engine.speculator, []
    resolve = speculator.resolve

    def propose(streams, room):
        drafter = speculator._drafter
        found = drafter.guesses(streams) if streams and drafter.ready(streams) else {}
        return Proposal({sequence: seats[:length] for sequence, (seats, _) in found.items() if seats}, bool(streams))

    def record(batch, drafting):
        resolve(batch, drafting)
        made.extend((list(sequence.tokens), sequence.draft) for sequence in batch.sampled if sequence.draft)

    speculator.propose, speculator.resolve = propose, record
    return made


def together(model, prompts, **options):
    sequences = [model.request(prompt, GREEDY | options).sequence for prompt in prompts]
    for sequence in sequences:
        model.engine.add(sequence)
    return [list(model.engine.tokens(sequence)) for sequence in sequences]


def nearly_best(logits, tokens):
    return (logits.max(-1).values - logits[range(len(tokens)), tokens]).max() < 0.1
