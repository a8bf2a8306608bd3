"""Data as a run prepares it, without the run."""

import json
import tempfile
from pathlib import Path

from autopar.cli.data.corpus import Corpus
from autopar.cli.data.files import training_files
from autopar.cli.training.preparation import PreparedData
from autopar.cli.training.resolving import with_pinned_data
from autopar.cli.training.run_folder import RunFolder


def prepared(job, parent):
    return PreparedData(with_pinned_data(job), RunFolder(Path(tempfile.mkdtemp(dir=parent))))


def token_arrays(job, tokenizer, say=print):
    corpus = Corpus(job, tokenizer, say, "data.path")
    arrays = list(corpus.tokens(corpus.records(training_files(job.data))))
    corpus.report()
    return arrays


def json_lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()
