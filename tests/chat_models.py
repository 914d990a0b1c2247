"""Tiny random checkpoints of other transformers chat models, and the oracle for them."""

import torch
import transformers as tf
from oracle import Oracle
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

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
    """Gemma 4: both streams, sliding windows shorter than the prompt, and embeddings per layer."""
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
    text |= {"layer_types": ["sliding_attention", "sliding_attention", "full_attention"], "tie_word_embeddings": False}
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


class ChatOracle(Oracle):
    """A picture is a PIL image, or (all of a film's frames, their rate), from which the stock processor chooses."""

    def __init__(self, name, space=""):
        self.processor = tf.AutoProcessor.from_pretrained(name)
        self.network = tf.AutoModelForMultimodalLM.from_pretrained(name, dtype=torch.float32)
        self.words = [space + word for word in self.words]

    def inputs(self, text, picture, sound):
        kinds, options = [], {}
        if isinstance(picture, Image.Image):
            kinds, options = ["image"], {"images": [[picture]]}
        elif picture is not None:
            frames, rate = picture
            metadata = {"total_num_frames": len(frames), "fps": rate, "duration": len(frames) / rate}
            kinds, options = ["video"], {"videos": [[frames]], "video_metadata": [metadata], "do_sample_frames": True}
        if sound is not None:
            kinds, options = [*kinds, "audio"], options | {"audio": [sound], "sampling_rate": 16000}
        chat = [{"role": "user", "content": [*({"type": kind} for kind in kinds), {"type": "text", "text": text}]}]
        prompt = self.processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        return self.processor(text=[prompt], add_special_tokens=False, return_tensors="pt", **options)
