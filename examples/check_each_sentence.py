"""A guard: ask the model afresh whether each sentence is true of the image, and take back those that it denies.

    python examples/check_each_sentence.py cat.jpg

It shows the mechanism. It has not been shown to make captions more faithful.
"""

import sys
from dataclasses import dataclass

import mmdecode as mm


@dataclass(frozen=True)
class CheckEachSentence(mm.Guard):
    threshold: float = 0.0  # log-odds of yes against no
    retries: int = 2  # after so many rewinds, the next denied sentence ends the answer

    def due(self, text):
        return text.rstrip().endswith((".", "!", "?"))

    def judge(self, row, span):
        adapter = row.engine.adapter
        sentence = adapter.text(row.tokens[span]).strip()
        if not sentence:  # only the end token
            return mm.Accept()
        yes, no = (adapter.tokenize(word)[0] for word in self.words(adapter))
        question = f'Is this true of the image? "{sentence}" Answer yes or no.'
        reply = yield mm.side_request(row, question, annotate=lambda choice: choice.logits[yes] - choice.logits[no])
        if reply.notes[0] >= self.threshold:
            return mm.Accept()
        return mm.Rewind(span.start, finish=row.stats.counts.get("rewinds", 0) >= self.retries)

    def words(self, adapter):
        """Most tokenizers fold the space before an answer into its first word."""
        return (" Yes", " No") if len(adapter.tokenize(" Yes")) == 1 else ("Yes", "No")


if __name__ == "__main__":
    stream = mm.load().stream(sys.argv[1], methods=CheckEachSentence(), max_side=512, max_new_tokens=120)
    for sentence in stream:
        print(sentence, end="", flush=True)
    print(f"\n[{stream.answer.stats.counts.get('rewinds', 0)} sentences taken back]")
