# Each target sets up .venv first, if need be.
PYTHON ?= python3
BIN := .venv/bin
SOURCES := $(sort $(shell find api scheduler cost_model targets primitives programs -name '*.py'))

.PHONY: demo test extras lint setup FORCE

demo: setup
	$(BIN)/tilewright tune matmul --seconds 30

test: setup .vulkan/ready
	$(BIN)/pytest --numprocesses 2 --dist loadgroup

# For the tests of PyTorch, of the T4 schema, and in a browser, which otherwise skip. They lie apart,
# since TVM would import PyTorch in every test's process. Chromium must be on PATH.
extras: setup
	$(BIN)/pip install --quiet --upgrade --target .venv/extras torch==2.13.0 playwright
	$(BIN)/pip install --quiet --upgrade --target .venv/extras --no-deps kernel_tuner==1.5.0

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p tilewright

setup: .venv/installed

# mypy and editors follow only a strict editable install, which links each file on its own.
.venv/installed: setup.cfg .venv/sources
	$(BIN)/pip install --quiet -e '.[dev,mpi,vulkan]' --config-settings editable_mode=strict
	@touch $@

.venv/sources: FORCE | $(BIN)/pip
	@test -d build && echo $(SOURCES) | cmp -s - $@ || echo $(SOURCES) > $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# Mesa's software driver, the Khronos validation layer and spirv-val. The tests find them here.
CONDA ?= $(shell command -v micromamba || command -v mamba || command -v conda)
.vulkan/ready:
	@test -n "$(CONDA)" || { echo "The Vulkan tests need micromamba, mamba or conda."; exit 1; }
	rm -rf .vulkan
	$(CONDA) create --quiet --yes --prefix $(CURDIR)/.vulkan --override-channels -c conda-forge \
		mesa-lavapipe libvulkan-loader spirv-tools vulkan-validation-layers
	mkdir .vulkan/loader
	ln -s ../lib/libvulkan.so.1 ../lib/libstdc++.so.6 .vulkan/loader
	sed 's|"libVkLayer|"$(CURDIR)/.vulkan/lib/libVkLayer|' \
		.vulkan/share/vulkan/explicit_layer.d/VkLayer_khronos_validation.json > .vulkan/loader/layer.json
	@touch $@
