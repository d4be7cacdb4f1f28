ARG BASE
FROM ${BASE}
COPY requirements.txt /
# The wheels and pip itself are mounted, so neither adds to the image.
RUN --mount=type=bind,source=wheels,target=/wheels --mount=type=bind,source=pip,target=/pip \
    PYTHONPATH=/pip python3 -m pip install --quiet --no-cache-dir --no-index --find-links /wheels \
    --break-system-packages --requirement /requirements.txt
COPY check.py /
COPY model.pt proof.pt /model/
