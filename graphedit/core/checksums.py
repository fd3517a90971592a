"""TensorFlow stores every CRC-32C in the same disguise, in checkpoints and in TFRecord files."""


def masked(crc: int) -> int:
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF
