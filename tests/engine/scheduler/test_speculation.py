import random
from itertools import chain, count, islice

import pytest

from vergence.engine.scheduler.prompt_lookup import DraftToken, PromptLookup
from vergence.engine.scheduler.speculation import DraftCandidates, choose_drafts

CPU, GPU = 12, 128


def drafts(lookup, most=15):
    return list(islice(lookup.propose(), most))


def tokens_after(tokens, most):
    return [draft.token for draft in drafts(PromptLookup(tokens), most)]


def test_the_longest_match_wins_and_then_the_latest():
    assert tokens_after([1, 2, 3, 40, 41, 9, 2, 3, 50, 1, 2, 3], 2) == [40, 41]
    assert tokens_after([2, 3, 40, 2, 3, 50, 51, 2, 3], 2) == [50, 51]
    assert tokens_after([1, 2, 3, 4, 5], 2) == tokens_after([7], 2) == []


def test_a_loop_is_drafted_past_the_end_and_any_token_id_will_do():
    loop = [0, 0xD800, 262_143]
    assert tokens_after(loop * 2, 7) == (loop * 3)[:7]


def test_one_scan_finds_what_a_plain_search_does():
    rng = random.Random(0)
    tokens = [0]
    for _ in range(300):
        tokens += rng.choices(range(2), k=rng.randint(1, 3))
        matches = [
            (length, end)
            for length in (1, 2, 3, 4, 6, 8, 12, 16, 24)
            for end in range(length, len(tokens))
            if tokens[end - length : end] == tokens[-length:]
        ]
        expected = [tokens[max(matches)[1]]] if matches else []
        assert tokens_after(tokens, 1) == expected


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


def decode(answer, prediction=()):
    """The steps that this answer takes on a CPU, and the draft tokens that they waste."""
    tokens, steps, wasted = [0], 0, 0
    lookup = PromptLookup(tokens, prediction)
    while rest := answer[len(tokens) - 1 :]:
        draft = choose_drafts({0: DraftCandidates(1000, drafts(lookup))}, 64, CPU).get(0, [])
        accepted = next(n for n in range(len(draft), -1, -1) if draft[:n] == rest[:n])
        tokens += rest[: accepted + 1]
        steps, wasted = steps + 1, wasted + len(draft) - accepted
    return steps, wasted


def page(seed=0):
    """Twenty paragraphs of 40 tokens, none of which comes twice."""
    words = random.Random(seed).sample(range(1000, 100_000), 800)
    return [words[start : start + 40] for start in range(0, 800, 40)]


def tagged(paragraphs):
    """Each has a tag with four new numbers before it, as in DocTags: 19 tokens with the end."""
    numbers, answer = count(200_000), []
    for words in paragraphs:
        answer += [1, *chain(*([2 + bool(i), 4, 5, next(numbers)] for i in range(4))), 6, *words, 7]
    return answer


def test_drafts_keep_in_step_through_the_numbers_in_tags():
    steps, _ = decode(answer := tagged(page()))
    assert steps <= len(answer) - 20 * 10


@pytest.mark.parametrize(
    "layer",
    [
        lambda paragraphs: paragraphs,
        lambda paragraphs: paragraphs[10:] + paragraphs[:10],
        lambda paragraphs: paragraphs[::-1],
        lambda paragraphs: [[*words[:20], 9, *words[20:]] for words in paragraphs],
        lambda paragraphs: [[8, *words[1:]] for words in paragraphs],
    ],
    ids=["in order", "columns swapped", "backwards", "line breaks", "other first tokens"],
)
def test_drafts_find_their_place_in_the_prediction_again(layer):
    answer = tagged(page())
    steps, _ = decode(answer, [*chain(*layer(page()))])
    assert steps < decode(answer)[0] / 3


def test_a_prediction_that_keeps_failing_is_soon_not_drafted():
    answer = [*chain(*page())]
    triples = [answer[start : start + 3] for start in range(0, len(answer), 3)]
    for wrong in (answer[::-1], [*chain(*page(seed=1))], [*chain(*triples[::-1])]):
        steps, wasted = decode(answer, wrong)
        assert CPU * (len(answer) - steps) + 0.05 * CPU * len(answer) > 2 * wasted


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
