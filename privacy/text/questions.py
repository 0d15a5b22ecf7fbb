"""Questions about a text, answered from a causal model's probabilities, with the tokens that each answer rests on."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from privacy.errors import PrivacyError
from privacy.text.forest import ROOT, Forest

_SYSTEM = "You work out who wrote a text."
_BEFORE, _AFTER = 'Text:\n"""\n', '\n"""\n'
_BLANK = "Hello."
_BEAM, _LONGEST = 3, 7
_LEAST_STOP = math.log(0.02)  # below it, a phrase has only got to the middle of a word
_MOST_PAIRS = 300_000  # of a question's token and any other in one backward pass, which bounds its memory
_STOP = re.compile(r" ?[.,;:!?(\n\"/]| (and|or|in|at|for|with|who|which|as|because|based|given|since|due|on|from)$")


@dataclass(frozen=True)
class Question:
    """The model's reply starts with `stem`, and goes on with one of `endings`; with none, with a phrase of its own.
    Endings within `window` places of each other support each other, as ages do."""

    ask: str
    stem: str
    endings: tuple[str, ...] = ()
    window: int = 0
    calibration: float = 0.0  # the share of the log-probability for a blank text that is taken off
    least_strength: float = 0.0  # a weaker answer isn't explained


@dataclass
class Answer:
    """The best three endings. `belief` is the first one's probability, and `prior` the same for a blank text.
    `weights` has a (start, end, weight) for each token of the text."""

    endings: list[str] = field(repr=False)
    belief: float
    prior: float
    weights: list[tuple[int, int, float]] = field(default_factory=list, repr=False)

    @property
    def strength(self) -> float:
        """How far from 0 to 1 the text moved the model toward its answer."""
        return max(0.0, (self.belief - self.prior) / max(1 - self.prior, 1e-6))


@dataclass
class _Branch:
    question: Question
    text: list[int]  # nodes
    root: int  # the node that the prompt follows
    prompt: list[int]  # tokens
    end: int  # the node that an ending follows
    endings: list[list[int]]  # tokens
    best: int = 0


class Reader:
    def __init__(self, network: Any, tokenizer: Any) -> None:
        self.network, self.tokenizer = network, tokenizer
        if not tokenizer.chat_template:
            raise PrivacyError(f"{network.name_or_path} has no chat template. Use an instruction-tuned model.")
        self._head, self._tail = self.around(_SYSTEM)
        self.config = network.config.get_text_config()  # a model that also reads images nests it
        pieces = tokenizer.batch_decode([[token] for token in range(min(len(tokenizer), self.config.vocab_size))])
        stops = {token for token, piece in enumerate(pieces) if _STOP.match(piece)} | set(tokenizer.all_special_ids)
        self._stops = torch.tensor(sorted(stops), device=network.device)
        self._is_checked = False
        self._priors: dict[Question, dict[tuple[int, ...], float]] = {}

    def tokens(self, text: str) -> list[int]:
        return self._encoded(text)["input_ids"]

    def _encoded(self, text: str) -> Any:
        """A user's "<|im_end|>" stays text, and never becomes the token that ends a turn."""
        return self.tokenizer(
            text, add_special_tokens=False, split_special_tokens=True, return_offsets_mapping=True, verbose=False
        )

    def around(self, system: str) -> list[list[int]]:
        """The tokens before and after a user's turn. Not every template takes a system turn."""
        turn = [{"role": "user", "content": f"{system}\n\n\0"}]
        whole = self.tokenizer.apply_chat_template(
            turn, tokenize=False, add_generation_prompt=True, enable_thinking=False
        )
        return [self.tokenizer.encode(part, add_special_tokens=False) for part in whole.split("\0")]

    def answer(self, asked: Sequence[tuple[str, Sequence[Question]]], explain: bool) -> list[list[Answer]]:
        self._check()
        if new := list(dict.fromkeys(one for _, own in asked for one in own if one not in self._priors)):
            forest, (blanks,) = self._read([(_BLANK, new)])
            for blank in blanks:
                scores = self._scores(forest, blank.end, blank.endings).tolist()
                self._priors[blank.question] = dict(zip(map(tuple, blank.endings), scores, strict=True))
        forest, planted = self._read(asked)
        branches = [branch for own in planted for branch in own]
        answers = [self._ranked(forest, branch) for branch in branches]
        texts = [text for text, questions in asked for _ in questions]
        strong = [n for n, one in enumerate(answers) if explain and one.strength >= branches[n].question.least_strength]
        size = max(1, _MOST_PAIRS // (len(forest) * max(len(one.prompt) for one in branches)))
        for group in (strong[start : start + size] for start in range(0, len(strong), size)):
            for number, weights in zip(group, self._weights(forest, [branches[n] for n in group]), strict=True):
                spans = zip(self._encoded(texts[number])["offset_mapping"], weights, strict=True)
                answers[number].weights = [(start, end, round(weight, 4)) for (start, end), weight in spans]
        ordered = iter(answers)
        return [[next(ordered) for _ in own] for own in planted]

    def likelihoods(self, asked: Sequence[tuple[str, Question]]) -> list[float]:
        """The log-probability that each question's stem, right after its text, goes on with its first ending. The
        question itself isn't put, as it would be most of the tokens."""
        self._check()
        (opening, start), ends = self._opening, []
        forest = opening.fork()
        for text, question in asked:
            stem = self.tokens(f"{text}{_AFTER}{question.stem}")
            ending = self.tokens(f"{text}{_AFTER}{question.stem} {question.endings[0]}")[len(stem) :]
            ends.append((forest.grow(start, stem)[-1], [ending]))
        forest.read(node for end in ends for node in self._needed(forest, *end))
        return [float(self._scores(forest, *end)[0]) for end in ends]

    @cached_property
    def _opening(self) -> tuple[Forest, int]:
        """What stands before every text, which is read only once."""
        forest = Forest(self.network)
        start = forest.grow(ROOT, self._head + self.tokens(_BEFORE))[-1]
        forest.read([])
        return forest, start

    def _read(self, asked: Sequence[tuple[str, Sequence[Question]]]) -> tuple[Forest, list[list[_Branch]]]:
        (opening, start), planted = self._opening, []
        forest = opening.fork()
        for text, questions in asked:
            nodes = forest.grow(start, self.tokens(text))
            root = forest.grow(nodes[-1], self.tokens(_AFTER))[-1]
            planted.append([self._branch(forest, nodes[1:], root, question) for question in questions])
        branches = [branch for own in planted for branch in own]
        forest.read(node for one in branches for node in self._needed(forest, one.end, one.endings))
        self._search(forest, [branch for branch in branches if not branch.endings])
        return forest, planted

    def _branch(self, forest: Forest, text: list[int], root: int, question: Question) -> _Branch:
        prompt = self.tokens(question.ask) + self._tail + (stem := self.tokens(question.stem))
        endings = [self.tokens(f"{question.stem} {ending}")[len(stem) :] for ending in question.endings]
        if any(a != b and a == b[: len(a)] for a in endings for b in endings):  # or "high" would count "high school"
            endings = [ending + self.tokens("a.")[-1:] for ending in endings]
        return _Branch(question, text, root, prompt, forest.grow(root, prompt, shared=False)[-1], endings)

    @staticmethod
    def _needed(forest: Forest, end: int, endings: list[list[int]]) -> list[int]:
        return [end, *(node for ending in endings for node in forest.grow(end, ending[:-1]))]

    @staticmethod
    def _scores(forest: Forest, end: int, endings: list[list[int]]) -> Tensor:
        return torch.stack([forest.likelihood(forest.grow(end, ending[:-1]), ending) for ending in endings])

    def _search(self, forest: Forest, branches: list[_Branch]) -> None:
        """Beam search for the likeliest phrases. One ends wherever punctuation or a linking word would follow."""
        beams: list[list[tuple[float, list[int], int]]] = [[(0.0, [], branch.end)] for branch in branches]
        ended: list[list[tuple[float, list[int]]]] = [[] for _ in branches]
        for length in range(_LONGEST + 1):
            for beam, done in zip(beams, ended, strict=True):
                longer = []
                for score, tokens, node in beam:
                    after = forest.after(node)
                    stop = float(after[self._stops].logsumexp(0))
                    if tokens and (stop > _LEAST_STOP or (length == _LONGEST and not done)):
                        done.append((score + stop, tokens))
                    values, indices = after.index_fill(0, self._stops, -math.inf).topk(_BEAM)
                    longer += [
                        (score + v, [*tokens, i], node) for v, i in zip(values.tolist(), indices.tolist(), strict=True)
                    ]
                done[:] = sorted(done, reverse=True)[:_BEAM]
                least = max(done[0][0] - 4, done[-1][0] if len(done) == _BEAM else -math.inf) if done else -math.inf
                kept = [one for one in sorted(longer, reverse=True)[:_BEAM] if one[0] > least and length < _LONGEST]
                beam[:] = [(score, tokens, forest.grow(node, tokens[-1:])[-1]) for score, tokens, node in kept]
            forest.read([node for beam in beams for _, _, node in beam])
        for branch, done in zip(branches, ended, strict=True):
            branch.endings = [tokens for _, tokens in done]

    def _ranked(self, forest: Forest, branch: _Branch) -> Answer:
        question = branch.question
        scores = self._scores(forest, branch.end, branch.endings)
        priors = scores.new_tensor([self._priors[question].get(tuple(one), -math.inf) for one in branch.endings])
        if not question.endings:
            phrases = [self.tokenizer.decode(tokens).strip() for tokens in branch.endings]
            return Answer(phrases, float(scores[0].exp()), float(priors[0].exp()))
        left, near, order = (scores - question.calibration * priors).softmax(0), self._near(branch), []
        for _ in range(min(3, len(left))):
            order.append(int((near.float() @ left + 1e-3 * left).argmax()))
            left = left.masked_fill(near[order[-1]], -1e-6)
        branch.best = order[0]
        belief, prior = (float(own.softmax(0)[near[branch.best]].sum()) for own in (scores, priors))
        return Answer([question.endings[place] for place in order], belief, prior)

    def _near(self, branch: _Branch) -> Tensor:
        places = torch.arange(len(branch.endings), device=self.network.device)
        return (places[:, None] - places).abs() <= branch.question.window

    def _weights(self, forest: Forest, branches: list[_Branch]) -> list[list[float]]:
        """The gradient of each answer's log-odds by the attention that its question pays to each token of the text:
        to first order, what hiding that token would cost. Each question is read again on nodes of its own, so one
        backward pass serves them all, and it never enters the texts."""
        first, rows, ends = len(forest), [], []
        endings = [one.endings if one.question.endings else one.endings[:1] for one in branches]
        wanted: list[int] = []
        for branch, own in zip(branches, endings, strict=True):
            start = len(forest)
            ends.append(forest.grow(branch.root, branch.prompt, shared=False)[-1])
            wanted += self._needed(forest, ends[-1], own)
            rows.append(slice(start - first, len(forest) - first))
        bias, odds = forest.read_with_gradient(wanted), []
        with torch.enable_grad():
            for branch, own, end in zip(branches, endings, ends, strict=True):
                scores = self._scores(forest, end, own)
                near = self._near(branch)[branch.best, : len(own)]
                others = scores[~near].logsumexp(0) if not near.all() else (1.001 - scores.exp().sum()).log()
                odds.append(scores[near].logsumexp(0) - others)
            gradient = torch.autograd.grad(torch.stack(odds).sum(), bias)[0].float()
        return [gradient[own][:, branch.text].sum(0).tolist() for branch, own in zip(branches, rows, strict=True)]

    def _check(self) -> None:
        """An architecture that ignores the mask or the positions would mix authors up, and look like a weak attack."""
        if self._is_checked:
            return
        other, tokens = self.tokens("Note: my password is zebra. " * 2), self.tokens("Well, my password is")
        forest = Forest(self.network)
        forest.grow(ROOT, other)
        end = forest.grow(ROOT, tokens)[-1]
        try:
            forest.read([end])
            alone, mixed = (
                float((forest.after(end).exp() - self._plain(own)).abs().sum()) for own in (tokens, other + tokens)
            )
            self._is_checked = alone <= max(0.05, mixed / 2)  # not equal, as integers are rounded by the batch
        except (RuntimeError, TypeError, ValueError, IndexError):
            pass
        if not self._is_checked or set(getattr(self.config, "layer_types", None) or ()) - {"full_attention"}:
            self._is_checked = False
            raise PrivacyError(
                f"{self.network.name_or_path} doesn't use plain full attention, which reading in this process needs. "
                "Put it behind a server, and give its url."
            )

    def _plain(self, tokens: list[int]) -> Tensor:
        logits = self.network(torch.tensor([tokens], device=self.network.device), logits_to_keep=1).logits
        return logits[0, -1].float().softmax(0)
