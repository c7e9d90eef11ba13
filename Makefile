# Each target first sets up .venv, if it is missing or out of date.
PYTHON ?= python3
BIN := .venv/bin
SOURCES := $(sort $(shell find api scheduler cost_model targets primitives programs -name '*.py'))

.PHONY: demo test extras lint setup FORCE

demo: setup
	$(BIN)/tilewright tune matmul --seconds 30

test: setup .vulkan/ready .vulkan/radv.json
	$(BIN)/pytest --numprocesses 2 --dist loadgroup

# Installs what the tests of models, PyTorch, the T4 schema and the browser need. Without it, those
# skip, and the last also needs Chromium on PATH. The packages get a folder of their own, because TVM
# imports PyTorch if it can find it, which would slow down every test process.
extras: setup
	$(BIN)/pip install --quiet --upgrade --target .venv/extras torch==2.13.0 playwright \
		expecttest onnxruntime transformers
	$(BIN)/pip install --quiet --upgrade --target .venv/extras --no-deps kernel_tuner==1.5.0

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p tilewright

setup: .venv/installed

# mypy and editors can follow only a strict editable install. That links each source file on its own,
# so it is redone whenever the list of source files, kept in .venv/sources, changes.
.venv/installed: setup.cfg .venv/sources
	$(BIN)/pip install --quiet -e '.[dev,mpi,onnx,vulkan]' --config-settings editable_mode=strict
	@touch $@

.venv/sources: FORCE | $(BIN)/pip
	@test -d build && echo $(SOURCES) | cmp -s - $@ || echo $(SOURCES) > $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# Installs Mesa's software Vulkan driver, the Khronos validation layer and spirv-val into .vulkan,
# where the tests look for them.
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

# Unpacks AMD's driver from Debian's or Ubuntu's package, since conda-forge has none. It compiles for
# chips that are not here. Where that fails, as on other systems, the tests that need it skip.
.vulkan/radv.json: | .vulkan/ready
	-rm -rf .vulkan/radv && mkdir .vulkan/radv && cd .vulkan/radv \
		&& apt-get download -qq mesa-vulkan-drivers && dpkg -x *.deb . \
		&& library=$$(echo $$PWD/usr/lib/*/libvulkan_radeon.so) && ! ldd $$library | grep 'not found' \
		&& sed "s|\"library_path\".*so\"|\"library_path\": \"$$library\"|" \
			usr/share/vulkan/icd.d/radeon_icd*.json > ../radv.json
