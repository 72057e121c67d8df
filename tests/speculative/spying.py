"""Seeing what a proposer drafts."""


def drafts_of(proposer, monkeypatch):
    """A list that fills with (seed, tokens so far, {path of tokens: probability})."""
    seen, draft = [], proposer.draft

    def spy(self, rows, limit):
        drafts = draft(self, rows, limit)
        for row, guesses in zip(rows, drafts, strict=True):
            paths = []
            for parent, token, _ in guesses:
                paths.append((*(paths[parent] if parent >= 0 else ()), token))
            odds = dict(zip(paths, (guess.probability for guess in guesses), strict=True))
            seen.append((row.request.seed, list(row.tokens), odds))
        return drafts

    monkeypatch.setattr(proposer, "draft", spy)
    return seen
