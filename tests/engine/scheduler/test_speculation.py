import random
from itertools import islice

from vergence.engine.scheduler.prompt_lookup import DraftToken, PromptLookup
from vergence.engine.scheduler.speculation import DraftCandidates, choose_drafts

CPU, GPU = 12, 128


def drafts(lookup, count=15):
    return list(islice(lookup.propose(), count))


def tokens_after(tokens, count):
    return [draft.token for draft in drafts(PromptLookup(tokens), count)]


def test_the_longest_match_wins_and_then_the_latest():
    assert tokens_after([1, 2, 3, 40, 41, 9, 2, 3, 50, 1, 2, 3], 2) == [40, 41]
    assert tokens_after([2, 3, 40, 2, 3, 50, 51, 2, 3], 2) == [50, 51]
    assert tokens_after([1, 2, 3, 4, 2], 2) == tokens_after([7], 2) == []


def test_a_loop_is_drafted_past_the_end_and_any_token_id_will_do():
    loop = [0, 0xD800, 262_143]
    assert tokens_after(loop * 2, 7) == (loop * 3)[:7]


def test_one_scan_finds_what_a_plain_search_does():
    rng = random.Random(0)
    tokens = [0]
    lookup = PromptLookup(tokens)
    for _ in range(300):
        tokens += rng.choices(range(2), k=rng.randint(1, 3))
        matches = [
            (length, end)
            for length in (2, 3, 4, 6, 8, 12, 16, 24)
            for end in range(length, len(tokens))
            if tokens[end - length : end] == tokens[-length:]
        ]
        expected = [tokens[max(matches)[1]]] if matches else []
        assert [draft.token for draft in drafts(lookup, 1)] == expected


def draft_length(lookup, sequences=1, step_cost=CPU, position=100):
    candidates = {0: DraftCandidates(position, drafts(lookup))}
    candidates |= {other: DraftCandidates(position, []) for other in range(1, sequences)}
    return len(choose_drafts(candidates, 64, step_cost).get(0, []))


def test_drafts_are_longer_for_a_longer_match_and_for_cheaper_compute():
    passage = list(range(200))
    weak, strong = (PromptLookup(passage + passage[:matched]) for matched in (3, 100))
    assert 0 < draft_length(weak) < draft_length(weak, step_cost=GPU)
    assert draft_length(weak) < draft_length(strong) == 15
    assert draft_length(weak, position=30_000) == 0
    assert draft_length(strong, sequences=48) == 0


def test_misses_turn_drafting_off_until_they_are_forgotten():
    tokens = [1, 2, 3, 4, 5, 6, 1, 2, 3]
    lookup = PromptLookup(tokens)
    assert draft_length(lookup)
    for _ in range(12):
        lookup.record_rejection()
    assert not draft_length(lookup)
    tokens += [*range(100, 250), 1, 2, 3]
    assert draft_length(lookup)


def test_draft_tokens_are_looked_up_only_as_far_as_they_could_pay():
    read = []

    def sure(key):
        for token in range(15):
            read.append(key)
            yield DraftToken(token, 0.99)

    assert not choose_drafts({key: DraftCandidates(100, sure(key)) for key in range(250)}, 6, GPU)
    assert not read
    assert choose_drafts({key: DraftCandidates(100, sure(key)) for key in range(8)}, 8, GPU)
    assert len(read) <= 8 + 8


def test_the_room_goes_to_the_likeliest_drafts():
    candidates = {
        "sure": DraftCandidates(0, [DraftToken(1, 0.99), DraftToken(2, 0.98), DraftToken(3, 0.5)]),
        "fair": DraftCandidates(0, [DraftToken(4, 0.7), DraftToken(5, 0.6)]),
    }
    assert choose_drafts(candidates, 3, CPU) == {"sure": [1, 2], "fair": [4]}
