"""The flags that several commands share."""

from typing import Annotated

from typer import Option

from mmdecode.defaults import DEFAULT_MODEL, DEFAULT_VIDEO_MODEL

Model = Annotated[str, Option("--model", metavar="NAME", help="Hub name or local folder.")]
ModelForMedia = Annotated[
    str | None,
    Option(
        "--model",
        metavar="NAME",
        help=f"Hub name or folder. Default: {DEFAULT_MODEL}; for video, {DEFAULT_VIDEO_MODEL}.",
    ),
]
Method = Annotated[
    list[str] | None,
    Option(
        "--method", "-m", metavar="SPEC", help="A method, as name:key=value,... Repeatable; see `mmdecode methods`."
    ),
]
Draft = Annotated[
    bool | None,
    Option("--draft/--no-draft", help="Draft with ngram. Default: in float32 only, where the output is the same."),
]
MaxNewTokens = Annotated[int, Option(min=1, metavar="N", help="Longest answer.")]
Temperature = Annotated[float, Option(min=0, metavar="T", help="0 is greedy.")]
TopK = Annotated[int | None, Option(min=0, metavar="K", help="Sample among the K likeliest tokens.")]
TopP = Annotated[float | None, Option(min=0, max=1, metavar="P", help="Sample within this probability mass.")]
Seed = Annotated[int | None, Option(metavar="N", help="Fixes all randomness.")]
MaxSide = Annotated[
    int | None, Option(min=1, metavar="PIXELS", help="Longest image side that the model sees. 512 is one SmolVLM tile.")
]
Frames = Annotated[
    int | None,
    Option(
        min=1, metavar="N", help="Frames of a video to show. Default: one a second, up to 16 on a CPU and 64 on a GPU."
    ),
]
Fps = Annotated[float | None, Option(metavar="X", help="Frames of a video to show per second, in place of --frames.")]
BatchSize = Annotated[int, Option(min=1, metavar="N", help="Requests decoded together.")]
CacheMb = Annotated[int, Option(min=1, metavar="N", help="Memory for encoded images and cached prompts.")]
Device = Annotated[str | None, Option(metavar="NAME", help="cpu, cuda, cuda:N or mps. Default: the best there is.")]
Dtype = Annotated[str | None, Option(metavar="NAME", help="float32, float16 or bfloat16.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
NumBeams = Annotated[int | None, Option(min=1, metavar="N", help="Beam search of this width.")]
RepetitionPenalty = Annotated[float | None, Option(metavar="X", help="Above 1 discourages repeats.")]
NoRepeatNgramSize = Annotated[int | None, Option(min=0, metavar="N", help="No run of N tokens comes twice.")]
MinNewTokens = Annotated[int | None, Option(min=0, metavar="N", help="Shortest answer.")]
MinP = Annotated[float | None, Option(min=0, max=1, metavar="P", help="Sample above this share of the likeliest.")]
LengthPenalty = Annotated[float | None, Option(metavar="X", help="Beam search: above 0 favours long answers.")]
WholeSentences = Annotated[
    bool, Option("--whole-sentences", help="End on a whole sentence within --max-new-tokens, and stop at a loop.")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace files that exist.")]
Schema = Annotated[str | None, Option(metavar="FILE", help="Answer in JSON of this schema: a file, or JSON text.")]
Regex = Annotated[str | None, Option(metavar="PATTERN", help="Answer with text that matches this.")]
Choices = Annotated[
    list[str] | None, Option(metavar="A,B", help="Answer with one of these. Repeat the flag for ones with commas.")
]
TopLogprobs = Annotated[
    int | None, Option(min=0, metavar="N", help="Give each token's log-probability, and N alternatives, in the JSON.")
]
Stop = Annotated[list[str] | None, Option(metavar="TEXT", help="End the answer before this text. Repeatable.")]
LogitBias = Annotated[list[str] | None, Option(metavar="ID=X", help="Add X to a token's score. Repeatable.")]
FrequencyPenalty = Annotated[float | None, Option(metavar="X", help="Taken off a token's score for each use so far.")]
PresencePenalty = Annotated[float | None, Option(metavar="X", help="Taken off a token's score once it has been used.")]
System = Annotated[str | None, Option(metavar="TEXT", help="A system message.")]
PromptTemplate = Annotated[
    str | None,
    Option(
        metavar="TEXT",
        help="Text around each prompt, which stands at {prompt}. It may name a record's columns, as in {hint}.",
    ),
]
Limit = Annotated[int | None, Option(min=1, metavar="N", help="Use only the first N records.")]
Compile = Annotated[bool, Option("--compile", help="Run decoding steps under torch.compile.")]
Fast = Annotated[bool, Option("--fast", help="Answer sooner, and only nearly the same. It says what it chose.")]
EncoderPrecision = Annotated[
    str | None, Option(metavar="NAME", help="The vision encoder's arithmetic: int8, bfloat16, auto or exact.")
]
DecoderPrecision = Annotated[str | None, Option(metavar="NAME", help="The decoder's weights: int8, auto or exact.")]
Field = Annotated[str | None, Option(metavar="NAME", help="Default: found by its usual names.")]
Images = Annotated[str | None, Option(metavar="DIR", help="Where the images are. Default: beside each input.")]
