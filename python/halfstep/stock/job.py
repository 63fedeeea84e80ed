"""What a job file comes to, short of its weights: its config, tokenizer, task and data."""

import functools
from collections.abc import Iterator
from typing import Any

import transformers

from ..errors import Invalid
from ..rows import row as as_dict
from .access import Access
from .codec import ByteCodec, Codec, TokenizerCodec, ids_under, load_tokenizer
from .config import merge, positions_of, read_changes, read_config, vocabulary_of
from .data.batches import SampleSource
from .data.chat_format import ChatFormats, use_template
from .data.corpus import Data, Input, about, find_inputs, open_data
from .data.examples import Examples, RandomExamples
from .data.fields import Fields
from .data.labels import Classes, find_classes, label_of
from .data.locations import Locator
from .data.recipe import Recipe
from .data.token_file import Tally
from .hub import ModelFolder, find_folder, read_json
from .tasks import choose_task, is_classifier

LONGEST_DEFAULT_SEQUENCE = 1024


class Job:
    """`spec` is resolved. Without `weights`, a model's are neither downloaded nor looked for."""

    def __init__(self, spec: Any, access: Access, weights: bool = True) -> None:
        self.spec, self.access = spec, access
        self.notes: list[str] = []  # Warnings for the user.
        self._own_overrides = as_dict(spec.model).get("config", {})
        self.folder: ModelFolder | None = None
        self.adapter: ModelFolder | None = None
        self.commit: str | None = None  # Of model.pretrained, if that is on the hub.
        self._find_folders(weights)
        self.adapter_changes = read_changes(self.adapter)
        self.overrides = self.adapter_changes | {
            key: merge(self.adapter_changes.get(key), value)
            if key in self.adapter_changes
            else value
            for key, value in self._own_overrides.items()
        }
        self.config = read_config(self.folder, self.overrides, access)
        self.generation = self._read_generation_config()
        self.codec = self._read_codec()
        self.vocabulary = self._choose_vocabulary()
        self._locator = Locator(access, self.notes)
        self._train = find_inputs("data.train", spec.data, self._locator, self.notes)
        with about("data.train"):
            first_row = next((row for _, _, row in self._train_rows()), {})
        self.task = choose_task(spec, self.config, Fields(first_row))
        self.recipe = Recipe(
            task=self.task,
            data=spec.data,
            length=self._choose_length(),
            vocabulary=self.vocabulary,
            has_token_types=getattr(self.config, "type_vocab_size", 0) > 1,
            codec=self.codec,
            chats=ChatFormats(self.codec),
            classes=self._find_classes() if self.task == "classification" else None,
        )

    def _find_folders(self, weights: bool) -> None:
        model, access = self.spec.model, self.access
        if model.adapter:
            with about("model.adapter"):
                self.adapter = find_folder(model.adapter, access, weights=weights)
        if not model.pretrained:
            return
        with about("model.pretrained"):
            folder = find_folder(model.pretrained, access, model.commit or model.revision, weights)
            self.commit = folder.commit
            if folder.has("adapter_config.json"):
                if folder.has("config.json") or self.adapter or model.HasField("lora"):
                    raise Invalid(
                        "it has a PEFT adapter; name that as model.adapter, and its base here"
                    )
                settings = read_json(folder.path / "adapter_config.json")
                base = str(settings.get("base_model_name_or_path") or "")
                if not base:
                    raise Invalid("it is an adapter that names no base; name it as model.adapter")
                self.adapter = folder
                folder = find_folder(base, access, settings.get("revision"), weights)
            self.folder = folder

    def _companion(self, *patterns: str) -> ModelFolder | None:
        """The folder with a tokenizer or the like: the adapter's if that has one."""
        return self.adapter if self.adapter and self.adapter.has(*patterns) else self.folder

    def _read_generation_config(self) -> Any:
        folder = self._companion("generation_config.json")
        if folder and folder.has("generation_config.json"):
            generation = transformers.GenerationConfig.from_pretrained(folder.path)
        else:
            generation = transformers.GenerationConfig.from_model_config(self.config)
        for key, value in self.overrides.items():
            if hasattr(generation, key) and key not in ("use_cache", "transformers_version"):
                setattr(generation, key, value)
        return generation

    def _read_codec(self) -> Codec:
        data, text = self.spec.data, self.config.get_text_config()
        own = self._companion("tokenizer_config.json", "tokenizer.json")
        with about("data.tokenizer" if data.tokenizer else "model.pretrained"):
            tokenizer = load_tokenizer(
                data.tokenizer, own, self.access, "auto_map" in self.overrides
            )
        if data.HasField("chat_template"):
            use_template(data.chat_template, tokenizer, self.access)
        if tokenizer is None:
            lacks = not data.tokenizer and vocabulary_of(self.config) > 256
            refusal = "needs a tokenizer, but model.pretrained has none; set data.tokenizer"
            return ByteCodec(text, refusal if lacks else None)
        codec = TokenizerCodec(tokenizer, text, self.generation, is_own=not data.tokenizer)
        # So that `transformers` knows these tokens too, in a tokenizer.json that came alone.
        for name, token in (("eos_token", codec.end), ("mask_token", codec.mask)):
            if token in codec.special_ids and getattr(tokenizer, name) is None:
                setattr(tokenizer, name, tokenizer.convert_ids_to_tokens(token))
        if data.tokenizer and codec.end is not None:
            text.eos_token_id = codec.end
        return codec

    def _choose_vocabulary(self) -> int:
        """A pretrained model grows by its tokenizer's added tokens. Others would not be its own."""
        size = vocabulary_of(self.config)
        beyond = range(size, self.codec.size)
        may_grow = self.folder is not None and "vocab_size" not in self.overrides
        return size + len(beyond) * (may_grow and self.codec.added_ids.issuperset(beyond))

    def _choose_length(self) -> int:
        positions = positions_of(self.config)
        usual = positions or getattr(self.codec.tokenizer, "model_max_length", None) or 1 << 20
        length = self.spec.data.sequence_length or min(usual, LONGEST_DEFAULT_SEQUENCE)
        if positions is not None and length > positions:
            raise Invalid(
                f"data.sequence_length is {length}, but the model has {positions} positions; lower "
                "it or set model.config.max_position_embeddings"
            )
        return int(length)

    def _train_rows(self) -> Iterator[tuple[Input, int, dict[str, Any]]]:
        for one in (one for source in self._train for one in source if one.has_rows):
            for line, row in one.rows():
                self.access.progress.tick()
                yield one, line, row

    def _find_classes(self) -> Classes:
        def labels() -> Iterator[str]:
            for one, line, row in self._train_rows():
                with one.blaming(line):
                    yield label_of(Fields(row), self.spec.data)

        config = self.config
        own = [str(config.id2label[i]) for i in range(config.num_labels)]
        if not any(one.has_rows for source in self._train for one in source):
            return Classes(own)
        is_given = "id2label" in self._own_overrides or "num_labels" in self._own_overrides
        with about("data.train"):
            classes = find_classes(labels(), own if is_given or is_classifier(config) else None)
        if (
            is_given
            and classes.names != own
            and ("id2label" in self._own_overrides or len(own) != len(classes.names))
        ):
            raise Invalid(f"model.config has the classes {own}, but data.train has {classes.names}")
        return classes

    @property
    def pad(self) -> int:
        """The token that fills rows out. It is masked, so any will do."""
        sides = (self.config.get_text_config(), self.codec.tokenizer)
        ids = [i for side in sides for i in ids_under(side, "pad_token_id")] + [self.codec.end or 0]
        return next((i for i in ids if 0 <= i < self.vocabulary), 0)

    def forget_data(self) -> None:
        """Leaves the job with random tokens, for work that needs only its task and classes."""
        self._train = []

    def open_data(self, holds_out: bool = True) -> Data:
        """Without data.train, the tokens are random."""
        if not self._train:
            size, length = 2 * self.spec.batch.size, self.recipe.length
            return Data(RandomExamples(self.task, size, length, self.vocabulary), None, Tally(), [])
        entries = find_inputs("data.valid", self.spec.data, self._locator, self.notes)
        valid = [one for entry in entries for one in entry]
        return open_data(self.recipe, self.access, self._train, valid, holds_out)

    @functools.cached_property
    def data(self) -> Data:
        return self.open_data()

    def source(self, name: str, examples: Examples) -> SampleSource:
        """`name` is "train" or "valid"."""
        return SampleSource(
            name, examples, self.recipe, self.pad, self.spec.batch.HasField("tokens")
        )
