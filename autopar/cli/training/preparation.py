"""Setting up a run's data: its tokenizer's files and its tokens, the later parts of which are made while it trains."""

import concurrent.futures
import contextlib
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from msgspec.structs import replace

from ...engine.util.formatting import size_text
from ...models.pretrained import COMPANIONS, locate
from ..config import JobConfig, paths_in
from ..data.batches import TextData
from ..data.corpus import has_records
from ..data.files import format_of, size_of, training_files
from ..data.sampling import Draw
from ..data.token_file import TokenWriter, new_index, read_index, write_index
from ..errors import CommandError
from . import inputs
from .progress import announce
from .run_folder import RunFolder

_SLOW_TO_TOKENIZE = 2**23


def _copy_tokenizer(job: JobConfig, folder: RunFolder) -> None:
    source = locate(job.model.pretrained, job.model.revision or None)
    for file in (file for pattern in COMPANIONS for file in source.glob(pattern)):
        (copy := folder.pretrained / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
    if job.data.chat_template:
        try:
            template = Path(job.data.chat_template).read_text("utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise CommandError(f"data.chat_template should name a Jinja file in UTF-8: {error}") from None
        shutil.rmtree(folder.pretrained / "additional_chat_templates", ignore_errors=True)
        (folder.pretrained / "chat_template.json").unlink(missing_ok=True)
        folder.write(folder.pretrained / "chat_template.jinja", template)


class PreparedData:
    """A run's tokens, made or checked as far as its first step needs. Those of a run that was stopped are kept."""

    def __init__(self, job: JobConfig, folder: RunFolder) -> None:
        """In `self.job`, `train.epochs` has become steps, and `data.stream` is decided."""
        self._folder = folder
        self._say: Callable[[str], None] = announce
        if job.model.pretrained and not folder.config.exists():
            _copy_tokenizer(job, folder)
        if folder.token_index.exists():
            index = read_index(folder.tokens)
        else:
            index = inputs.index_of_old_run(folder) or new_index(job)
        job = replace(job, data=replace(job.data, stream="always" if index.streams else "never"))
        self.tokenizer = folder.tokenizer(job, index.began)
        self.draw = Draw.of(job.sample, self.tokenizer)  # if it is refused, better now than after training
        if not index.is_complete and not inputs.has_data_checksum(folder):
            folder.tokens.unlink(missing_ok=True)  # making them again shows whether the data is the same
        is_read_whole = not folder.tokens.exists() and (job.train.epochs or not index.streams)
        if is_read_whole and (size := size_of(training_files(job.data))) > _SLOW_TO_TOKENIZE:
            announce(f"Tokenizing {size_text(size)} of data")
        self._writer = writer = TokenWriter(
            job, self.tokenizer, folder.tokens, index, lambda text: self._say(text)
        )
        writer.restore()
        while len(index.parts) < 2 or (job.train.epochs and not index.is_complete):
            writer.extend()
        write_index(folder.tokens, index)
        if index.is_complete:
            writer.report()
        inputs.record(job, folder, with_data=index.is_complete)
        if job.train.epochs:
            steps = TextData(job, folder.tokens).steps_for(job.train.epochs)
            job = replace(job, train=replace(job.train, steps=steps, epochs=0.0))
        self.job, self.data = job, TextData(job, folder.tokens)

    def describe(self) -> str:
        job, lines = self.job, [f"Text: {self.data.describe(self.tokenizer.unit)}"]
        if not has_records(job) and any(format_of(Path(path)) != "text" for path in paths_in(job.data.path)):
            lines += ["The file is read as plain text. To read its examples, set data.format=records."]
        lines += ["The first example, where the loss counts what is in [[ ]]:"]
        return "\n".join([*lines, self.data.first_example(self.tokenizer), ""])

    @contextlib.contextmanager
    def streaming(self, say: Callable[[str], None]) -> Iterator[None]:
        """Inside the block, the rest of the rows that the job needs are tokenized."""
        if self._writer.index.is_complete:
            yield
            return
        job, self._say = self.job, say
        with concurrent.futures.ThreadPoolExecutor() as threads:
            tasks = [
                threads.submit(self._extend_to, job.train.steps * job.train.batch),
                threads.submit(inputs.record, job, self._folder, with_data=True),
            ]
            try:
                yield
            finally:
                self._writer.cancelled.set()
        for task in tasks:
            task.result()

    def _extend_to(self, rows: int) -> None:
        writer = self._writer
        try:
            while not writer.index.is_complete and TextData(self.job, self._folder.tokens).rows < rows:
                writer.extend()
        except Exception as error:  # whatever it is, the ranks must not wait for ever
            if not writer.cancelled.is_set():
                writer.fail(
                    f"{error}\nTo go on without invalid records, resume with --set data.skip_invalid=true"
                )
                self._say(f"The job will stop when it reaches this: {error}")
        writer.report()
