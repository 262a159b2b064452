"""The operations on images that backends supply."""

from typing import TYPE_CHECKING

from ..interfaces.image import ImagePrimitives
from .operation import Operation

IMAGE = Operation[ImagePrimitives]("image")  # only in the C++ backend; the others use torch's operations

if TYPE_CHECKING:  # mypy checks the module against its protocol
    from .cpp import image as cpp_image

    _image: ImagePrimitives = cpp_image
