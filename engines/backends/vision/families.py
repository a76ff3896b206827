"""Each family's image processor and tower, and how its pictures stand in a prompt."""

from functools import cached_property
from typing import Any

import torch

from chatui.engines.backends.vision.detection import MAX_BIDIRECTIONAL_TOKENS
from chatui.engines.backends.vision.tower import Tower
from chatui.engines.core.pictures import Layout, Picture

LOW_DETAIL_TOKENS = 256
GEMMA4_LOW_DETAIL_TOKENS = 70


class Idefics3(Tower):
    """SmolVLM. In detail it sees tiles, and then the whole picture as one more."""

    processor_class = "idefics3.image_processing_pil_idefics3", "Idefics3ImageProcessorPil"

    def layout(self, picture: Picture, is_detailed: bool) -> Layout:
        inputs, vision, frame = (
            self._inputs(picture, is_detailed),
            self.config.vision_config,
            "<fake_token_around_image>",
        )
        rows, columns = int(inputs["rows"][0][0]), int(inputs["cols"][0][0])
        each = (vision.image_size // vision.patch_size // self.config.scale_factor) ** 2
        lines = [
            "".join(f"{frame}<row_{row + 1}_col_{column + 1}>{'<image>' * each}" for column in range(columns)) + "\n"
            for row in range(rows)
        ]
        tiles = "".join(lines) + "\n" if lines else ""
        return Layout(f"{tiles}{frame}<global-img>{'<image>' * each}{frame}", each * (rows * columns + 1))

    def _settings(self, is_detailed: bool) -> dict[str, Any]:
        return {"do_image_splitting": is_detailed, "return_row_col_info": True}

    def _forward(self, inputs: Any) -> torch.Tensor:
        tower, connector = self._modules
        tiles = self._on_device(inputs["pixel_values"][0]).split(1)  # One at a time bounds the memory.
        return torch.cat([connector(tower(pixel_values=tile).last_hidden_state)[0] for tile in tiles])[:, None]

    @cached_property
    def _modules(self) -> tuple[Any, Any]:
        tower = self._module("idefics3", "Idefics3VisionTransformer", r"vision_model\.", self.config.vision_config)
        return tower, self._module("idefics3", "Idefics3Connector", r"connector\.", self.config)


class Qwen(Tower):
    """Qwen3-VL and Qwen3.5. Qwen3-VL's DeepStack gives the further levels."""

    processor_class = "qwen2_vl.image_processing_pil_qwen2_vl", "Qwen2VLImageProcessorPil"

    def layout(self, picture: Picture, is_detailed: bool) -> Layout:
        _, height, width = self._inputs(picture, is_detailed)["image_grid_thw"][0].tolist()
        rows, columns = height // self._processor.merge_size, width // self._processor.merge_size
        return Layout("<|image_pad|>" * rows * columns, rows * columns, (rows, columns))

    def _settings(self, is_detailed: bool) -> dict[str, Any]:
        processor = self._processor
        most = LOW_DETAIL_TOKENS * (processor.patch_size * processor.merge_size) ** 2
        limits = {key: min(processor.size[key], most) for key in ("shortest_edge", "longest_edge")}  # In pixels.
        return {} if is_detailed else {"size": limits}

    def _forward(self, inputs: Any) -> torch.Tensor:
        output = self._tower(
            self._on_device(inputs["pixel_values"]), grid_thw=inputs["image_grid_thw"].to(self._device)
        )
        return torch.stack([output.pooler_output, *(getattr(output, "deepstack_features", None) or ())], dim=1)

    @cached_property
    def _tower(self) -> Any:
        name = type(self.config).__name__.replace("Config", "VisionModel")
        return self._module(self.config.model_type, name, r"visual\.", self.config.vision_config)


class Gemma3(Tower):
    """SigLIP, which was trained at one size. So there is only one detail."""

    processor_class = "gemma3.image_processing_pil_gemma3", "Gemma3ImageProcessorPil"

    def layout(self, picture: Picture, is_detailed: bool) -> Layout:
        tokens = self.config.mm_tokens_per_image
        return Layout(f"\n\n<start_of_image>{self._token * tokens}<end_of_image>\n\n", tokens)

    def _settings(self, is_detailed: bool) -> dict[str, Any]:
        return {"do_pan_and_scan": False}

    def _forward(self, inputs: Any) -> torch.Tensor:
        tower, projector = self._modules
        embeddings: torch.Tensor = projector(tower(self._on_device(inputs["pixel_values"])).last_hidden_state)
        return embeddings[0, :, None]

    @cached_property
    def _modules(self) -> tuple[Any, Any]:
        vision = self.config.vision_config
        vision.vision_use_head = False
        tower = self._module("siglip", "SiglipVisionModel", r"vision_tower\.(vision_model\.)?", vision)
        return tower, self._module("gemma3", "Gemma3MultiModalProjector", r"multi_modal_projector\.", self.config)


class Gemma4(Tower):
    processor_class = "gemma4.image_processing_pil_gemma4", "Gemma4ImageProcessorPil"

    def layout(self, picture: Picture, is_detailed: bool) -> Layout:
        tokens = int(self._inputs(picture, is_detailed)["num_soft_tokens_per_image"][0])
        return Layout(f"<|image>{self._token * tokens}<image|>", tokens)

    def _settings(self, is_detailed: bool) -> dict[str, Any]:
        most = MAX_BIDIRECTIONAL_TOKENS if is_detailed else GEMMA4_LOW_DETAIL_TOKENS
        return {"max_soft_tokens": min(self._processor.max_soft_tokens, most)}

    def _forward(self, inputs: Any) -> torch.Tensor:
        positions = inputs["image_position_ids"]
        is_patch = positions[0, :, 0] >= 0  # The rest is padding, for a batch.
        patches = self._on_device(inputs["pixel_values"][:, is_patch])
        embeddings: torch.Tensor = self._embed(patches, positions[:, is_patch].to(self._device))
        return embeddings[:, None]

    def _embed(self, patches: torch.Tensor, positions: torch.Tensor) -> Any:
        tower, projector = self._modules
        return projector(tower(patches, positions).last_hidden_state)

    @cached_property
    def _modules(self) -> tuple[Any, Any]:
        vision, text = self.config.vision_config, self.config.text_config
        tower = self._module("gemma4", "Gemma4VisionModel", r"vision_tower\.", vision)
        return tower, self._module("gemma4", "Gemma4MultimodalEmbedder", r"embed_vision\.", vision, text)


class Gemma4Unified(Gemma4):
    """It has no encoder: each large patch is projected to one token."""

    def _settings(self, is_detailed: bool) -> dict[str, Any]:
        # Its own processor, which needs torchvision, joins small patches into these.
        patches = {"patch_size": self.config.vision_config.model_patch_size, "pooling_kernel_size": 1}
        return super()._settings(is_detailed) | patches

    def _embed(self, patches: torch.Tensor, positions: torch.Tensor) -> Any:
        return self._embedder(patches, positions, return_dict=True).pooler_output[0]

    @cached_property
    def _embedder(self) -> Any:
        weight = "embedding_projection.weight"
        if published := self._readers.get(f"embed_vision.{weight}"):
            self._readers[f"embed_vision.multimodal_embedder.{weight}"] = published
        configs = self.config.vision_config, self.config.text_config
        prefix = r"(vision_embedder|embed_vision)\."
        return self._module("gemma4_unified", "Gemma4UnifiedVisionEmbedder", prefix, *configs)


TOWERS: dict[str, type[Tower]] = {
    "idefics3": Idefics3,
    "qwen3_vl": Qwen,
    "qwen3_5": Qwen,
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "gemma4_unified": Gemma4Unified,
}
