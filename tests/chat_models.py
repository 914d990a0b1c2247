"""Tiny random checkpoints of other transformers chat models, and the oracle for them."""

import json

import torch
import transformers as tf
from oracle import Oracle
from PIL import Image
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from madlib.tools.synthetic.qwen_omni import PREPROCESSOR, SIZES, draw_weight, named_as_on_disk, write_description

TEXT = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4}
TEXT |= {"num_key_value_heads": 2, "max_position_embeddings": 2048, "pad_token_id": 0, "bos_token_id": 1}
TEXT |= {"eos_token_id": 2}


def _tokenizer(marks):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special, alphabet = ["<pad>", "<bos>", "<end>", *marks.values()], pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(["both", "video", "audio", "Question: both video audio model user"], trainer)
    names = {"pad_token": "<pad>", "bos_token": "<bos>", "eos_token": "<end>", "extra_special_tokens": marks}
    return tf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **names)


def _template(reply, **items):
    media = "".join(f"{{% if c.type == '{kind}' %}}{text}{{% endif %}}" for kind, text in items.items())
    return (
        "<bos>{% for m in messages %}{% if m.role == 'user' %}user\n{% else %}" + reply + "{% endif %}"
        "{% for c in m.content %}" + media + "{% if c.type == 'text' %}{{ c.text | trim }}{% endif %}{% endfor %}"
        "<end>\n{% endfor %}{% if add_generation_prompt %}" + reply.rstrip(" ") + "{% endif %}"
    )


def _save(folder, config, processor):
    torch.manual_seed(0)
    network = tf.AutoModelForMultimodalLM.from_config(config)
    with torch.no_grad():
        for weight in network.parameters():
            if weight.ndim > 1:
                weight.normal_(std=weight[0].numel() ** -0.5)
        network.get_output_embeddings().weight[list(processor.tokenizer.added_tokens_decoder)] = 0
    network.save_pretrained(folder)
    processor.save_pretrained(folder)


def write_sighted_and_hearing(folder):
    """Gemma 4 as its laptop sizes are: both streams, short sliding windows, embeddings per layer, and shared keys."""
    tokenizer = _tokenizer({f"{name}_token": f"<{name}>" for name in ("image", "boi", "eoi", "audio", "boa", "eoa")})
    processor = tf.Gemma4Processor(
        tf.Gemma4AudioFeatureExtractor(),
        tf.Gemma4ImageProcessor(max_soft_tokens=70),
        tokenizer,
        tf.Gemma4VideoProcessor(max_soft_tokens=70, num_frames=3),
        _template("model\n", image="<image>", video="<|video|>", audio="<audio>"),
    )
    text = TEXT | {"vocab_size": len(tokenizer), "vocab_size_per_layer_input": len(tokenizer), "head_dim": 8}
    text |= {"global_head_dim": 16, "hidden_size_per_layer_input": 4, "sliding_window": 24}
    text |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "tie_word_embeddings": False}
    text |= {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "final_logit_softcapping": 30.0}
    tower = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = tf.Gemma4Config(
        text_config=text,
        vision_config=tower | {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 16},
        audio_config=tower | {"output_proj_dims": 32},
        tie_word_embeddings=False,
        **{f"{kind}_token_id": getattr(processor, f"{kind}_token_id") for kind in ("image", "video", "audio")},
    )
    _save(folder, config, processor)


def write_sighted(folder):
    """Qwen2.5-VL: no ears, positions in three dimensions, and here answers that start with a space."""
    marks = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>", "start": "<see>", "stop": "</see>"}
    tokenizer, size = _tokenizer(marks), {"shortest_edge": 56 * 56, "longest_edge": 112 * 112}
    processor = tf.Qwen2_5_VLProcessor(
        tf.Qwen2VLImageProcessor(size=size),
        tokenizer,
        tf.Qwen2VLVideoProcessor(size=size, fps=2),
        _template("model: ", image="<see><|image_pad|></see>", video="<see><|video_pad|></see>"),
    )
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    image, video, start, stop = tokenizer.convert_tokens_to_ids(list(marks.values()))
    config = tf.Qwen2_5_VLConfig(
        text_config=TEXT | {"vocab_size": len(tokenizer), "rope_parameters": rope},
        vision_config={"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32},
        image_token_id=image,
        video_token_id=video,
        vision_start_token_id=start,
        vision_end_token_id=stop,
    )
    _save(folder, config, processor)


def write_hearing(folder):
    """Qwen2-Audio: no eyes, and a processor that cuts sound at 30 s."""
    marks = {"audio_token": "<|AUDIO|>", "audio_bos_token": "<|audio_bos|>", "audio_eos_token": "<|audio_eos|>"}
    tokenizer = _tokenizer(marks)
    template = _template("model\n", audio="<|audio_bos|><|AUDIO|><|audio_eos|>")
    config = tf.Qwen2AudioConfig(
        text_config=TEXT | {"model_type": "qwen2", "vocab_size": len(tokenizer)},
        audio_config={"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 16},
        audio_token_index=tokenizer.audio_token_id,
    )
    _save(folder, config, tf.Qwen2AudioProcessor(tf.WhisperFeatureExtractor(feature_size=128), tokenizer, template))


def write_qwen3_omni(folder):
    """In the published layout: the thinker inside the whole model's config, and each expert's tensors apart."""
    write_description(folder, SIZES["tiny"])  # Qwen2.5-Omni's tokenizer and template have the same form
    older = json.loads((folder / "config.json").read_text())["thinker_config"]
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "head_dim": 16}
    vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    thinker = {name.replace("_index", "_id"): value for name, value in older.items() if "_token_" in name} | {
        "model_type": "qwen3_omni_moe_thinker",
        "position_id_per_seconds": 13,
        "media_recipe": {"min_pair_tokens": 4},
        "text_config": older["text_config"] | experts,
        "vision_config": vision | {"num_position_embeddings": 64, "deepstack_visual_indexes": [0]},
        "audio_config": older["audio_config"] | {"downsample_hidden_size": 8},
    }
    with torch.device("meta"):
        state = tf.Qwen3OmniMoeThinkerForConditionalGeneration(tf.Qwen3OmniMoeThinkerConfig(**thinker)).state_dict()
    shapes = {}
    for name, tensor in named_as_on_disk(state).items():
        stem, _, kind = name.rpartition(".")
        if not stem.endswith("experts"):
            shapes[name] = tensor.shape
        for part in ("gate", "up") * (kind == "gate_up_proj") + ("down",) * (kind == "down_proj"):
            shapes |= {f"{stem}.{n}.{part}_proj.weight": (64, 16) if part == "down" else (16, 64) for n in range(4)}
    weights = {name: draw_weight(name, shape, 0) for name, shape in shapes.items()}
    weights["thinker.lm_head.weight"][thinker["audio_token_id"] : thinker["video_token_id"] + 1] = 0
    save_file(weights | {"talker.unused": torch.ones(1)}, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3_omni_moe", "thinker_config": thinker}))
    changes = {"processor_class": "Qwen3OmniMoeProcessor", "patch_size": 16, "chunk_length": 30}
    (folder / "preprocessor_config.json").write_text(json.dumps(PREPROCESSOR | changes))


class Qwen3Oracle(Oracle):
    """A visual input is (resized frames, their rate)."""

    def __init__(self, folder):
        self.processor = tf.Qwen3OmniMoeProcessor.from_pretrained(folder)
        self.network = tf.Qwen3OmniMoeThinkerForConditionalGeneration.from_pretrained(folder)

    def inputs(self, text, visual, sound):
        both, options = visual is not None and sound is not None, {} if sound is None else {"audio": [sound]}
        if visual is not None:
            options |= {"videos": [visual[0]], "fps": visual[1], "do_resize": False}
        if both and hasattr(self.processor, "load_audio_from_video"):
            options |= {"load_audio_from_video": True, "audio_from_video_indices": [0]}
        elif both:
            options["use_audio_in_video"] = True
        kinds = ["video"] if visual is not None else ["audio"] * (sound is not None)
        chat = [{"role": "user", "content": [*({"type": kind} for kind in kinds), {"type": "text", "text": text}]}]
        prompt = self.processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        return dict(self.processor(text=prompt, return_tensors="pt", **options), use_audio_in_video=both)


class ChatOracle(Oracle):
    """A visual is a PIL image, or (all of a video's frames, their rate), from which the stock processor chooses."""

    def __init__(self, name, space="", senses=(1, 1, 1)):
        self.senses = senses
        self.processor = tf.AutoProcessor.from_pretrained(name)
        self.network = tf.AutoModelForMultimodalLM.from_pretrained(name, dtype=torch.float32)
        self.words = [space + word for word in self.words]

    def inputs(self, text, visual, sound):
        kinds, options = [], {}
        if isinstance(visual, Image.Image):
            kinds, options = ["image"], {"images": [[visual]]}
        elif visual is not None:
            frames, rate = visual
            metadata = {"total_num_frames": len(frames), "fps": rate, "duration": len(frames) / rate}
            kinds, options = ["video"], {"videos": [[frames]], "video_metadata": [metadata], "do_sample_frames": True}
        if sound is not None:
            kinds, options = [*kinds, "audio"], options | {"audio": [sound], "sampling_rate": 16000}
        chat = [{"role": "user", "content": [*({"type": kind} for kind in kinds), {"type": "text", "text": text}]}]
        prompt = self.processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        return self.processor(text=[prompt], add_special_tokens=False, return_tensors="pt", **options)
