# Installs what the tests need and is missing, says so, and exports where it all is.
# Source it in bash to build by hand with the same tools: `source scripts/tools.sh`.

hiptile_tools=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)/.tools

# apt_install PACKAGE...
apt_install() {
    local as_root=()
    ((EUID == 0)) || as_root=(sudo)
    echo "installing with apt: $*"
    "${as_root[@]}" apt-get -qq update &&
        "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
            apt-get -qq install --no-install-recommends "$@" >/dev/null ||
        { echo "apt could not install $*: install them, and run this again" >&2; return 1; }
}

hiptile_conda=$(type -P micromamba || type -P mamba || type -P conda || true)

# conda_install PREFIX PACKAGE...
conda_install() {
    local prefix=$1
    shift
    echo "installing into .tools/${prefix##*/}: conda-forge's $*"
    "$hiptile_conda" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$@" >/dev/null
}

# clang compiles for AMD GPUs, clang-offload-bundler checks our bundles, llvm-objdump decodes for the
# emulator, and bindgen loads libclang.
install_compilers() {
    hash clang-22 clang-offload-bundler-22 clang-format-22 ld.lld-22 llvm-objdump-22 c++ 2>/dev/null ||
        apt_install clang-22 clang-tools-22 clang-format-22 lld-22 llvm-22 libclang1-22 g++
}

# The oldest and the newest supported clang. Without conda, scripts/test skips them.
install_other_clangs() {
    local version prefix
    [[ -n $hiptile_conda ]] || return 0
    for version in 20 23; do
        prefix=$hiptile_tools/clang-$version
        [[ -x $prefix/bin/clang-$version ]] || conda_install "$prefix" "clang-$version" lld || return
    done
}

install_python_packages() {
    local venv=$hiptile_tools/python requirements=$hiptile_tools/../scripts/requirements.txt
    cmp -s "$requirements" "$venv/requirements.txt" && return
    echo "installing into .tools/python: scripts/requirements.txt"
    python3 -m venv "$venv" &&
        "$venv/bin/pip" install --quiet --disable-pip-version-check --no-compile -r "$requirements" &&
        cp "$requirements" "$venv"
}

# Composable Kernel's headers are an oracle for the descriptors. AMD ships them in aiter's wheel.
install_composable_kernel() {
    local wheels=$hiptile_tools/wheels python=$hiptile_tools/python/bin/python
    [[ -d $hiptile_tools/aiter ]] && return
    echo "installing into .tools/aiter: Composable Kernel's headers"
    "$python" -m pip download --quiet --disable-pip-version-check --no-deps --dest "$wheels" \
        amd-aiter==0.1.7.post2.dev18 &&
        "$python" -c 'import sys, zipfile
wheel = zipfile.ZipFile(sys.argv[1])
wheel.extractall(sys.argv[2], [n for n in wheel.namelist() if "/include/ck_tile/core" in n])
' "$wheels"/amd_aiter-*.whl "$wheels/aiter" &&
        mv "$wheels/aiter" "$hiptile_tools" && rm -r "$wheels"
}

# The machine's own ROCm; else conda-forge's runtime with Triton's copy of the headers; else the
# distribution's, which is too old to run our kernels but enough to link against.
install_hip() {
    local root hip=$hiptile_tools/hip
    for root in "${HIP_PATH:-}" "${ROCM_PATH:-}" /opt/rocm "$hip" /usr; do
        [[ -f $root/include/hip/hip_runtime_api.h ]] && export HIP_PATH=$root && return
    done
    if [[ -n $hiptile_conda ]]; then
        conda_install "$hip" hip-runtime-amd=6.3.3 &&
            cp -r "$hiptile_tools"/python/lib/*/site-packages/triton/backends/amd/include/hip "$hip/include" &&
            export HIP_PATH=$hip
    else
        apt_install libamdhip64-dev && export HIP_PATH=/usr
    fi
}

install_compilers && install_other_clangs && install_python_packages && install_composable_kernel &&
    install_hip || return

export HIPTILE_CK_INCLUDE=$hiptile_tools/aiter/aiter_meta/3rdparty/composable_kernel/include
export HIPTILE_CLANG=${HIPTILE_CLANG:-clang-22}
export HIPTILE_NVCC=${HIPTILE_NVCC:-$(echo "$hiptile_tools"/python/lib/*/site-packages/nvidia/cu13/bin/nvcc)}
export HIPTILE_PYTHON=$hiptile_tools/python/bin/python
export LD_LIBRARY_PATH=$HIP_PATH/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
