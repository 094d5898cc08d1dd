"""The articles that the `torch` engine summarises, and the score of its answers."""

import tomllib
from difflib import SequenceMatcher
from pathlib import Path
from statistics import mean

ARTICLES = tomllib.loads(Path(__file__).with_name("articles.toml").read_text())["articles"]
MAX_TOKENS = 32
ECHO_WORDS = 18


def prompts() -> list[str]:
    return [f"Summarize this article in one sentence: {article['text']}" for article in ARTICLES]


def rouge1(answers: list[str]) -> float:
    """The mean ROUGE-1 F-measure, from 0 to 100. An echo counts as 0: it would pass the gate on the article's words."""
    from rouge_score.rouge_scorer import RougeScorer

    scorer, scores = RougeScorer(["rouge1"]), []
    for article, prompt, answer in zip(ARTICLES, prompts(), answers, strict=True):
        scores.append(0 if _echoes(prompt, answer) else scorer.score(article["summary"], answer)["rouge1"].fmeasure)
        print(f"ROUGE-1 {100 * scores[-1]:5.1f}  {answer!r}")
    return 100 * mean(scores)


def _echoes(prompt: str, answer: str) -> bool:
    return SequenceMatcher(a=prompt.split(), b=answer.split(), autojunk=False).find_longest_match().size > ECHO_WORDS
