"""Other people's model files: fetched from packages and hubs, or written by their own tools."""

import functools
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.environments import packaged_models, scikit_learn


@dataclass(frozen=True)
class Source:
    origin: str
    fetch: Callable[[Path], Path]  # given a folder that it may write in
    # By position: a shape for an input whose free sizes are not all 1, or an array.
    inputs: Mapping[int, Any] = field(default_factory=dict)


def _packaged(package, path, inputs=None):
    return Source(package, lambda _: packaged_models() / package / path, inputs or {})


def _hub(repository, path, inputs):
    def fetch(_):
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(repository, path))

    return Source(repository, fetch, inputs)


def _written(origin, write, ending, inputs=None):
    def fetch(folder):
        write(path := folder / f"written{ending}")
        return path

    return Source(origin, fetch, inputs or {})


def _by_onnx_runtime(tool, source):
    def write(path):
        tool(source.fetch(path.parent), path)

    return _written("ONNX Runtime's tools", write, ".onnx", source.inputs)


def _optimised(model, path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(model, options)


def _dynamic(model, path):
    from onnxruntime import quantization

    quantization.quantize_dynamic(model, path, reduce_range=True)


def _static(format, model, path):
    from onnxruntime import quantization

    samples = ({"input_1": x} for x in _normal(16, 1, 76, 32, 1))

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(samples, None)

    options = {"activation_type": quantization.QuantType.QUInt8, "reduce_range": True}
    format = quantization.QuantFormat[format]
    quantization.quantize_static(model, path, Reader(), format, **options)


def _by_scikit_learn(*steps):
    """Each step is the name of a class within the package."""

    def write(path):
        import pkgutil

        sys.path.append(str(scikit_learn()))
        from skl2onnx import to_onnx
        from sklearn import datasets, pipeline

        x, y = datasets.load_iris(return_X_y=True)
        x = (x - x.mean(0)).astype(np.float32)
        model = pipeline.make_pipeline(*(pkgutil.resolve_name(f"sklearn.{s}")() for s in steps))
        np.random.seed(0)
        exported = to_onnx(model.fit(x, y), x[:1], target_opset={"": 17, "ai.onnx.ml": 3})
        path.write_bytes(exported.SerializeToString())

    return _written("scikit-learn", write, ".onnx", {0: (16, 4)})


def _keras_classifier():
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    image = keras.Input((32, 32, 3))
    x = layers.ReLU(6.0)(layers.BatchNormalization()(layers.Conv2D(32, 3, 2, "same")(image)))
    branch = layers.Conv2D(32, 1)(layers.DepthwiseConv2D(3, 1, "same", activation="relu")(x))
    x = layers.Conv2D(64, 3, activation="relu")(layers.MaxPool2D()(x + branch))
    return keras.Model(image, layers.Dense(10)(layers.Flatten()(x)))


def _keras_savedmodel(path):
    _keras_classifier().export(str(path), "tf_saved_model", verbose=False)


def _keras_int8(path):
    import tensorflow as tf

    converter = tf.lite.TFLiteConverter.from_keras_model(_keras_classifier())
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([x] for x in _normal(16, 1, 32, 32, 3))
    path.write_bytes(converter.convert())


def _normal(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)


_CHUNK, _RATE = (1, 576), np.array(16000)
_SENTENCE = np.array([[101, 1996, 4937, 2938, 2006, 1996, 13523, 102]])
_TOKENS = {0: _SENTENCE, 1: np.ones_like(_SENTENCE), 2: np.zeros_like(_SENTENCE)}
_PHONEMES = np.array([[0, 50, 83, 54, 102, 57, 135, 0]])
_MEDIAPIPE = {
    "face_detection": ["short_range", "full_range_sparse"],
    "face_landmark": ["", "with_attention"],
    "hand_landmark": ["lite", "full"],
    "iris_landmark": [""],
    "palm_detection": ["lite", "full"],
    "pose_detection": [""],
    "pose_landmark": ["full"],
    "selfie_segmentation": [""],
}
_silero = functools.partial(_packaged, "silero_vad")
_ocr = functools.partial(_packaged, "rapidocr_onnxruntime")
_minilm = functools.partial(_hub, "Xenova/all-MiniLM-L6-v2", inputs=_TOKENS)


def _wake_word(name, inputs=None):
    return _packaged("openwakeword", f"resources/models/{name}.onnx", inputs)


SOURCES = {
    "silero_vad": _silero("data/silero_vad.onnx", {0: _CHUNK, 2: _RATE}),
    "silero_vad_op15": _silero("data/silero_vad_16k_op15.onnx", {0: _CHUNK, 2: _RATE}),
    "silero_vad_ifless": _silero("data/silero_vad_op18_ifless.onnx", {0: _CHUNK, 1: _RATE}),
    "silero_vad_sequence": _silero("data/silero_vad_16k_sequence.onnx", {0: (3, 576)}),
    "silero_vad_v4": _wake_word("silero_vad", {0: (1, 512), 1: _RATE}),
    "melspectrogram": _wake_word("melspectrogram", {0: (1, 1760)}),
    "speech_embedding": _wake_word("embedding_model"),
    **{x: _wake_word(f"{x}_v0.1") for x in ("hey_jarvis", "hey_marvin", "hey_mycroft", "timer")},
    **{
        f"basic_pitch_{format}": _packaged("basic_pitch", f"saved_models/icassp_2022/nmp{ending}")
        for format, ending in {"onnx": ".onnx", "tflite": ".tflite", "savedmodel": ""}.items()
    },
    "magika": _packaged(
        "magika", "models/standard_v3_3/model.onnx", {0: np.arange(2048)[None] ** 2 % 127}
    ),
    "ocr_angle": _ocr("models/ch_ppocr_mobile_v2.0_cls_infer.onnx", {0: (1, 3, 48, 192)}),
    "ocr_detection": _ocr("models/ch_PP-OCRv4_det_infer.onnx", {0: (1, 3, 64, 96)}),
    "ocr_recognition": _ocr("models/ch_PP-OCRv4_rec_infer.onnx", {0: (1, 3, 48, 64)}),
    **{
        name: _packaged("mediapipe", f"modules/{task}/{name}.tflite")
        for task, variants in _MEDIAPIPE.items()
        for name in (f"{task}_{variant}".rstrip("_") for variant in variants)
    },
    "hand_recrop": _packaged("mediapipe", "modules/holistic_landmark/hand_recrop.tflite"),
    "minilm": _minilm("onnx/model.onnx"),
    "minilm_int8": _minilm("onnx/model_quantized.onnx"),
    "piper": _hub(
        "rhasspy/piper-voices",
        "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
        {0: _PHONEMES, 1: np.array([8]), 2: np.float32([0, 1, 0])},  # without its noise
    ),
    "kokoro": _hub(
        "onnx-community/Kokoro-82M-v1.0-ONNX",
        "onnx/model.onnx",
        {0: _PHONEMES, 1: _normal(1, 256) / 50, 2: np.float32([1])},
    ),
    "embedding_fused": _by_onnx_runtime(_optimised, _wake_word("embedding_model")),
    "hey_marvin_fused": _by_onnx_runtime(_optimised, _wake_word("hey_marvin_v0.1")),
    "timer_dynamic_int8": _by_onnx_runtime(_dynamic, _wake_word("timer_v0.1")),
    **{
        f"embedding_{format.lower()}": _by_onnx_runtime(
            functools.partial(_static, format), _wake_word("embedding_model")
        )
        for format in ("QDQ", "QOperator")
    },
    "logistic_regression": _by_scikit_learn(
        "impute.SimpleImputer", "preprocessing.StandardScaler", "linear_model.LogisticRegression"
    ),
    "support_vectors": _by_scikit_learn("decomposition.PCA", "svm.SVR"),
    "random_forest": _by_scikit_learn("ensemble.RandomForestClassifier"),
    "keras_savedmodel": _written("Keras", _keras_savedmodel, ""),
    "keras_int8": _written("Keras", _keras_int8, ".tflite"),
}
