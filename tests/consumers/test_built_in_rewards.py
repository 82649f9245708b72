import pytest

from rollbook.consumers.rewards.maths import last_number, math
from rollbook.consumers.rewards.screens import equal_rewards
from rollbook.consumers.rewards.texts import choice, exact, f1, regex


@pytest.mark.parametrize(
    ("response", "label", "reward"),
    [
        ("A: 7", ["7"], 1),
        ("so 3 + 4 = 7", 7, 1),
        ("7, or perhaps 8", "7", 0),
        ("no idea", "7", 0),
        ("", "0", 0),
        ("#### 1,250\n" + "and so on " * 60, "1250", 1),
        ("#### 18\nThat took 3 steps.", "She makes 9 * 2 = 18.\n#### 18", 1),
        ("The answer is $18.00 for 2 days", 18, 1),
        ("**Answer:** 9 * 2 = 18 dollars", 18.0, 1),
        ("Answer: 180", 18, 0),
        ("10-3", -3, 0),
        ("it falls to -3.", "-3", 1),
        ("it falls to -3.", "3", 0),
        ("about .5", 0.5, 1),
        (r"\boxed{5} after 12 tries", 5, 1),
        (r"\boxed{4}, no: \boxed{5}", 4, 0),
        (r"\boxed{\frac{1}{2}}", "0.5", 1),
        (r"\boxed{\frac{1}{2}}", "2", 0),
        (r"The answer is $\sqrt{8}$.", r"2\sqrt{2}", 1),
        (r"The answer is $\sqrt{8}$.", "8", 0),
        (r"\boxed{x^2+1}", "1 + x^2", 1),
        (r"\boxed{(1, 2)}", "(2, 1)", 0),
        ("9" * 5000, 9, 0),
    ],
    ids=lambda value: str(value)[:24],
)
def test_the_maths_reward_compares_final_answers(response, label, reward):
    assert math(response, label) == reward


def test_last_number_takes_no_notice_of_markers():
    assert (last_number("#### 5 or 6", 6), last_number("16", 6), last_number("six", 6)) == (1, 0, 0)


@pytest.mark.parametrize("label", [None, "", [], {"a": 1}])
@pytest.mark.parametrize("reward", [math, exact, choice, f1, regex])
def test_a_useless_label_is_an_error_and_not_a_zero(reward, label):
    with pytest.raises(ValueError, match="label"):
        reward("1", label)


@pytest.mark.parametrize(
    ("response", "label", "reward"),
    [
        (" Paris\n", "Paris", 1),
        ("paris", "Paris", 0),
        ("It is Paris", "Paris", 0),
        ("7", "007", 0),
        ("7", 7, 1),
        ("NYC", ["New York", "NYC"], 1),
        ("<think><answer>Rome</answer></think> So: <answer> Paris </answer>", "Paris", 1),
    ],
)
def test_exact_wants_the_label_and_nothing_else(response, label, reward):
    assert exact(response, label) == reward


def test_exact_can_ignore_case():
    assert exact("STRASSE", "Straße", ignore_case=True) == 1


@pytest.mark.parametrize(
    ("response", "chosen"),
    [
        ("B", "B"),
        ("(b)", "B"),
        ("**C.** Paris, unlike D", "C"),
        ("A is tempting, but the answer is (C).", "C"),
        ("The answer is A because B is wrong.", "A"),
        ("Answer: B\nNo. Final answer: **D**", "D"),
        ("answer: d", "D"),
        ("The correct answer is option B", "B"),
        (r"Not A. \boxed{\text{B}}", "B"),
        ("I think that C fits.", "C"),
        ("A dog barks, so B.", "B"),
        ("The answer is a mystery.", None),
        ("The answer is A or B.", None),
        ("A, B, C, D", None),
        ("A) one\nB) two\nC) three", None),
        ("Because", None),
        ("", None),
    ],
)
def test_choice_credits_one_letter_at_most(response, chosen):
    assert [letter for letter in "ABCDI" if choice(response, letter)] == ([chosen] if chosen else [])


def test_choice_does_not_guess_where_numbered_labels_start():
    assert (choice("B", 1, first_index=0), choice("B", "2", first_index=1), choice("B", "(b)")) == (1, 1, 1)
    with pytest.raises(ValueError, match="first_index"):
        choice("B", 1)


@pytest.mark.parametrize(
    ("response", "label", "reward"),
    [
        ("The Eiffel Tower!", "eiffel tower", 1),
        ("red red fox", "red dog", 2 * (1 / 3) * (1 / 2) / (1 / 3 + 1 / 2)),
        ("Obama", ["Barack Obama", "president Barack Obama"], 2 / 3),
        ("北京", "北京市", 0.8),
        ("", "cat", 0),
        ("the", "A", 0),
    ],
)
def test_f1_is_the_overlap_of_words(response, label, reward):
    assert f1(response, label) == pytest.approx(reward)


def test_regex_takes_its_pattern_from_the_label_or_from_an_option():
    assert (regex("call 555-1234", r"\d{3}-\d{4}"), regex("call me", r"\d")) == (1, 0)
    assert (regex("<a>x</a>", pattern="<a>.+</a>"), regex("x", pattern="<a>.+</a>")) == (1, 0)
    assert [regex("[1] then [ 2 ]", label, r"\[(.*?)\]") for label in (1, 2)] == [0, 1]


def test_rewards_that_differ_by_rounding_alone_are_equal():
    assert (equal_rewards([0.3, 0.1 + 0.2]), equal_rewards([0.3, 0.3001])) == ("every reward is 0.3", None)
