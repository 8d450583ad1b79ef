"""A Hugging Face model, by name or folder, read a tensor at a time."""

import copy
import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, GenerationConfig

from engines.distributed.world import World
from engines.errors import UsageError
from engines.models import bottleneck, config_file, dequantising, multimodal, rope_config, vocabulary
from engines.models.adapters.folder import BASE_FILE, AdapterFolder, refuse_hub_adapter
from engines.models.config_reading import read_config, read_generation_config, read_stored_config
from engines.models.empty_weights import allocate_stored_buffers, empty_weights
from engines.models.formats import MultimodalFormat, TransformersFormat, named_tensors
from engines.models.heads import draw_new_tensor, may_be_new
from engines.models.hub import model_files
from engines.models.loading import load_model
from engines.models.source import EarlierRun, ModelHandle, ModelSource
from engines.models.weight_files import WeightFiles
from engines.storage.manifest import check_weights
from engines.storage.run_folder import PROCESSOR_FILES
from engines.system.nesting import load_json

logger = logging.getLogger(__name__)


class Pretrained(ModelSource):
    """Names a Hugging Face model without loading it, so that under ZeRO-3 each rank reads only its shard.

    `config` and `generation_config` replace the model's own. With a larger `vocab_size`, the new rows start as the
    mean of the old ones. The other keywords mean what they do to `from_pretrained`. A LoRA adapter's folder names its
    base model with that adapter on it. A multimodal language model is built in full, as the class it was saved as.
    """

    _has_new_bottleneck = False
    _earlier: EarlierRun | None = None

    def __init__(
        self,
        name_or_path: str | Path,
        *,
        auto_class: Any = AutoModelForCausalLM,
        config: Any = None,
        generation_config: Any = None,
        revision: str | None = None,
        cache_dir: str | None = None,
        trust_remote_code: bool = False,
        attn_implementation: str | None = None,
    ) -> None:
        self._given = self._name = str(name_or_path)
        if adapter := AdapterFolder.at(name_or_path):
            self.adapter_folder, self._name, revision = adapter.path, adapter.base_name, adapter.base_revision
        self._auto_class = auto_class
        self._config = config
        self._generation_config = generation_config
        self._location: dict[str, Any] = {"revision": revision, "cache_dir": cache_dir}
        self._building: dict[str, Any] = {"trust_remote_code": trust_remote_code}
        if attn_implementation is not None:
            self._building["attn_implementation"] = attn_implementation

    def __repr__(self) -> str:
        return f"Pretrained({self._given!r})"

    def relocated(self, find: Callable[[str], Path | None]) -> "Pretrained":
        source = copy.copy(self)
        if self.adapter_folder is None and (folder := find(self._name)):
            source._given = source._name = str(folder)
        return source

    def handle(self, seed: int) -> "PretrainedHandle":
        config, files = self._read_config(), functools.cache(self._files)
        auto_class, model = self._skeleton(config)
        if self._has_text_only_class(config) and _lacks_towers(model, files()):
            auto_class, model = AutoModelForCausalLM, self._build(AutoModelForCausalLM, config)
        if config.is_encoder_decoder and model.can_generate():
            _untie_stored_output_layer(model, files())
        return PretrainedHandle(model, auto_class, config, self, files, seed)

    def continuing(self, earlier: EarlierRun) -> "Pretrained":
        source = copy.copy(self)
        source._earlier = earlier
        return source

    def _read_config(self) -> Any:
        config = copy.deepcopy(self._config or read_config(self._given, **self._config_keywords))
        dequantising.drop_quantisation(config, self._name)
        # Marian names the size of its output layer a second time, and added tokens change only the first.
        if getattr(config, "share_encoder_decoder_embeddings", False):
            config.decoder_vocab_size = config.vocab_size
        sizes, recorded = vocabulary.other_table_sizes(config), self._earlier.identity if self._earlier else {}
        # The first release left these tables as they were.
        if any(recorded.get(f"the model's {key}") != size for key, size in sizes.items()):
            vocabulary.grow_other_tables(config, self._stored_config().get_text_config().vocab_size)
        return config

    @property
    def _config_keywords(self) -> dict[str, Any]:
        return {"trust_remote_code": self._building["trust_remote_code"], **self._location}

    def _stored_config(self) -> Any:
        """Return the config beside the weights, which a caller's or an adapter's may differ from."""
        return read_stored_config(self._name, **self._config_keywords)

    def _config_content(self) -> dict[str, Any] | None:
        """A caller who gives a config may name a folder that has none."""
        with model_files(self._name, "config", **self._location) as files:
            path = files.fetch(config_file.FILE_NAME)
        return None if path is None else load_json(path.read_bytes())

    def _skeleton(self, config: Any) -> tuple[Any, Any]:
        """Return the auto class that builds the model, and the model on the meta device."""
        auto_class = self._auto_class
        if auto_class is AutoModelForCausalLM:
            auto_class = multimodal.published_auto_class(config)
        model = self._build(auto_class, config)
        if self._has_text_only_class(config) and self._was_trained_text_only(model):
            return AutoModelForCausalLM, self._build(AutoModelForCausalLM, config)
        return auto_class, model

    def _has_text_only_class(self, config: Any) -> bool:
        has_multimodal_class = multimodal.published_auto_class(config) is not AutoModelForCausalLM
        return (
            self._auto_class is AutoModelForCausalLM
            and has_multimodal_class
            and type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
        )

    def _was_trained_text_only(self, model: Any) -> bool:
        if self._earlier is not None:
            return multimodal.FROZEN_TOWERS not in self._earlier.identity
        if self.adapter_folder is None:
            return False
        files = WeightFiles.in_folder(self.adapter_folder, "adapter_model.safetensors", "adapter_model.bin")
        return files is not None and multimodal.is_text_only_adapter(files.keys(), model)

    def _build(self, auto_class: Any, config: Any) -> Any:
        try:
            with empty_weights():
                model = auto_class.from_config(copy.deepcopy(config), dtype=torch.float32, **self._building)
        except (ImportError, ValueError) as error:
            cause = str(error).strip().splitlines()[0]
            raise UsageError(f"{self._name} cannot be built as an {auto_class.__name__}: {cause}") from error
        if low_rank := bottleneck.Bottleneck.of(config):
            with empty_weights():
                low_rank.install(model)
        model.tie_weights()
        allocate_stored_buffers(model)
        if model.can_generate():
            model.generation_config = self._generation_config or self._own_generation_config(model)
        return model

    def _own_generation_config(self, model: Any) -> Any:
        if self.adapter_folder is not None and (self.adapter_folder / "generation_config.json").is_file():
            return GenerationConfig.from_pretrained(self.adapter_folder)
        return read_generation_config(self._name, **self._location) or model.generation_config

    def _files(self) -> WeightFiles:
        names = ("model.safetensors", "pytorch_model.bin", f"{bottleneck.STEM_PREFIX}model.safetensors")
        check_weights(Path(self._name))
        with model_files(self._name, "weights", **self._location) as files:
            try:
                weights = WeightFiles.find(files.fetch, *names)
            except UsageError:
                files.raise_failure()
                raise
            if weights is None:
                refuse_hub_adapter(self._name, files)
                files.raise_failure()
                raise UsageError(f"{self._name} has no weights: it has no model.safetensors or pytorch_model.bin.")
            if self._auto_class is not AutoModelForCausalLM:
                # The weights beside a classifier's adapter are its base model's, and would load without it.
                refuse_hub_adapter(self._name, files, BASE_FILE)
        if dequantising.is_quantised(weights):
            logger.info("%s is stored quantised, so its weights are dequantised as they are read.", self._name)
            return dequantising.DequantisedFiles(weights, self._stored_config())
        return weights

    def _processor_files(self) -> dict[str, bytes]:
        with model_files(self._name, "processor", **self._location) as files:
            paths = {name: files.fetch(name) for name in PROCESSOR_FILES}
            files.check_optional("processor")
        return {name: path.read_bytes() for name, path in paths.items() if path is not None}


def _owner_class(model: nn.Module, name: str) -> str:
    return type(model.get_submodule(name.rpartition(".")[0])).__name__


def _lacks_towers(model: Any, files: WeightFiles) -> bool:
    """Some multimodal models are published with their towers' tensors removed and their config unchanged."""
    towers = multimodal.tower_parameters(model)
    return bool(towers) and towers.keys().isdisjoint(TransformersFormat(model).names_in(files))


def _untie_stored_output_layer(model: Any, files: WeightFiles) -> None:
    """T5's configs always claim a tied output layer, but Flan-T5 and mT5 have their own, as only their files show."""
    head, keys = model.get_output_embeddings(), set(files.keys())
    tied = [name for name, weight in model.named_parameters(remove_duplicate=False) if weight is head.weight]
    stored = [name for name in tied if name in keys]
    own = [name for name in stored if model.get_submodule(name.rpartition(".")[0]) is head]
    if own and any(not torch.equal(files.read(name)[0], files.read(own[0])[0]) for name in stored):
        head.weight = nn.Parameter(torch.empty_like(head.weight))
        model.all_tied_weights_keys.pop(own[0], None)


def skeleton_of(source: Pretrained) -> Any:
    """Return the model on the meta device. Unlike `handle`, this never fetches the weights files."""
    return source._skeleton(source._read_config())[1]


def with_new_bottleneck(source: Pretrained, low_rank: bottleneck.Bottleneck) -> Pretrained:
    """Add a bottleneck to a source that was given a config. The caller must load the factors' values."""
    source = copy.copy(source)
    source._config, source._has_new_bottleneck = copy.deepcopy(source._config), True
    low_rank.write_to(source._config)
    return source


class PretrainedHandle(ModelHandle):
    model: Any
    format: TransformersFormat

    def __init__(
        self, model: Any, auto_class: Any, config: Any, source: Pretrained, files: Callable[[], WeightFiles], seed: int
    ) -> None:
        self._auto_class, self._config, self._source, self._seed = auto_class, config, source, seed
        self._find_files = files
        base_config = source._config_content()
        if multimodal.is_multimodal(model.config):
            folder_format: TransformersFormat = MultimodalFormat(model, base_config, files, source._processor_files)
        else:
            folder_format = TransformersFormat(model, base_config)
        super().__init__(model, folder_format, config.dtype or self._stored_dtype())
        tensors = named_tensors(model)
        self._shapes = {name: tensors[name].shape for name in self.format.names}
        self._parameters = [name for name in self.format.names if isinstance(tensors[name], nn.Parameter)]
        self._may_be_new = {name for name in self.format.names if may_be_new(model, name)}
        # Marian's and Pegasus' sinusoidal positions are frozen parameters, which their files may leave out.
        self._computed = {name for name in self._parameters if "Sinusoidal" in _owner_class(model, name)}
        by_tensor = {id(tensors[name]): name for name in self.format.names}
        self._stored_as = {name: by_tensor.get(id(tensor)) for name, tensor in tensors.items()}

    @functools.cached_property
    def _files(self) -> WeightFiles:
        return self._find_files()

    @functools.cached_property
    def _skeleton(self) -> Any:
        """A second model with no weights, since a backend empties or shards the modules of the first."""
        with torch.random.fork_rng(devices=[]):
            return self._source._build(self._auto_class, self._config)

    @functools.cached_property
    def _stored_shapes(self) -> dict[str, torch.Size]:
        shapes = self.format.stored_shapes(self._files).items()
        return {name: shape for alias, shape in shapes if (name := self._stored_as.get(alias))}

    @functools.cached_property
    def _growth(self) -> vocabulary.VocabularyGrowth:
        return vocabulary.VocabularyGrowth(self._skeleton, self._stored_shapes)

    def weight_files(self) -> WeightFiles:
        return self._files

    def context_extension(self) -> dict[str, Any] | None:
        if rope_config.global_rope(self._config) is None:
            return None
        return rope_config.extension_of(self._config, self._source._stored_config()) or None

    def dtype_of(self, name: str) -> torch.dtype:
        return self.format.own_dtypes.get(name, self.dtype)

    def stand_in_for(self, reference: Mapping[str, Any]) -> None:
        super().stand_in_for(reference)
        if isinstance(self.format, MultimodalFormat):
            self.format.stand_in_for(reference)

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"the base model's weights": self._files.fingerprint()}

    def unrecorded_identity(self, earlier: EarlierRun) -> dict[str, Any]:
        if rope_config.IDENTITY_KEY in earlier.identity or self.context_extension() is None:
            return {}
        # An adapter has no config of its own, and damage to one is left for the resume itself to report.
        with suppress(Exception):
            return rope_config.identity(read_stored_config(str(earlier.folder), **self._source._config_keywords))
        return rope_config.identity(self._source._stored_config())

    def reference(self) -> dict[str, Any]:
        name, files = self._source._name, self._files
        if Path(name).is_dir():
            place = {"name_or_path": str(Path(name).resolve()), "revision": None}
        else:
            place = {"name_or_path": name, "revision": files.commit()}
        return super().reference() | place | {"fingerprint": files.fingerprint()}

    def new_parameters(self) -> dict[str, int]:
        stored, new = self._stored_shapes, {}
        for name in self._parameters:
            if stored.get(name) == self._shapes[name] or (name in stored and self._has_shrunk(name)):
                continue
            if name in stored and self._growth.has_grown(name):
                if token := self._growth.first_new_token(name):
                    new[name] = token
            elif name in self._may_be_new:
                new[name] = 0
        return new

    def tensors(self, world: World) -> Iterator[tuple[str, Tensor]]:
        missing = dict.fromkeys(self._shapes, True)
        samples: dict[str, Tensor] = {}
        for alias, stored in self.format.from_stored(self._files):
            if stored.is_floating_point() and stored.itemsize == 1:
                raise UsageError(
                    f"{self._source._name}: {alias} is stored in FP8 with no `_scale_inv` tensor, so it cannot be "
                    "dequantised. Name the unquantised model."
                )
            name = self._stored_as.get(alias)
            if name is None or (tensor := self._resized(name, stored)) is None:
                continue
            sample = tensor.reshape(-1)[:1024].clone()
            if not torch.equal(samples.setdefault(name, sample), sample) and name not in missing:
                raise UsageError(
                    f"{self._source._name}: the config ties {alias} to another tensor, but the files hold different "
                    'values for the two. Set "tie_word_embeddings": false in its config.json.'
                )
            if missing.pop(name, False):
                yield name, tensor
        # A buffer that the files lack keeps the value that its module gave it.
        new = [name for name in missing if name in self._parameters]
        factors = [name for name in new if bottleneck.factor_name(name)]
        lost = [name for name in new if name not in self._may_be_new and name not in self._computed]
        if not self._source._has_new_bottleneck and self._source.adapter_folder is None:
            lost += factors
        if lost:
            raise UsageError(f"{self._source._name} lacks {len(lost)} of the model's tensors, such as {lost[0]}.")
        drawn = [name for name in new if name not in factors and name not in self._computed]
        if drawn and self._source.adapter_folder is None:
            logger.warning("%s has no %s: starting from random values.", self._source._name, ", ".join(drawn))
        yield from ((name, draw_new_tensor(self._skeleton, name, self._seed)) for name in new)

    def release(self, trained: Mapping[str, Tensor] | None, folder: Path | None) -> Callable[[], nn.Module]:
        if bottleneck.Bottleneck.of(self.model.config):
            return lambda: load_model(Pretrained(str(folder), auto_class=self._auto_class), torch.device("cpu"))
        return lambda: self._auto_class.from_pretrained(folder, **self._source._building)

    def _stored_dtype(self) -> torch.dtype:
        matrices = (tensor for tensor in map(self._files.read_meta, self._files.keys()) if tensor.ndim == 2)
        return next((tensor.dtype for tensor in matrices if tensor.is_floating_point()), torch.float32)

    def _has_shrunk(self, name: str) -> bool:
        """Whether this is an embedding table whose unused last rows were removed before an adapter was trained."""
        shape, stored = self._shapes[name], self._stored_shapes[name]
        size = getattr(self._config.get_text_config(), "vocab_size", None)
        is_shorter = shape[1:] == stored[1:] and shape[:1] == (size,) and shape[:1] < stored[:1]
        return self._source.adapter_folder is not None and is_shorter

    def _resized(self, name: str, tensor: Tensor) -> Tensor | None:
        """Resize a stored tensor to the model's shape. None for a head of another size, which is reinitialised."""
        shape = self._shapes[name]
        if tensor.shape == shape:
            return tensor
        if self._has_shrunk(name):
            return tensor[: shape[0]]
        if name.endswith("final_logits_bias") and tensor.shape[1] < shape[1]:
            # BART and its kin hold this with a column, and not a row, for each token.
            return nn.functional.pad(tensor, (0, shape[1] - tensor.shape[1]))
        if self._growth.has_grown(name):
            return self._growth.extended(name, tensor)
        if name in self._may_be_new:
            return None
        raise UsageError(
            f"{self._source._name}: {name} is stored as {tuple(tensor.shape)}, but the config needs {tuple(shape)}."
        )
