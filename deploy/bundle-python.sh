#!/bin/sh
# Usage: bundle-python.sh OUTPUT_DIRECTORY
# Copies the python3 on PATH, with its dynamic loader and shared libraries, into OUTPUT_DIRECTORY. At that path it runs in
# any Linux image of the same architecture, whatever C library the image has, and does not affect the image's own programs.
set -eu
output_directory=$1
interpreter=$(python3 -c 'import os, sys; print(os.path.realpath(sys.executable))')
source_stdlib=$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')
output_stdlib=$output_directory/lib/$(basename "$source_stdlib")

mkdir -p "$output_directory/bin" "$output_directory/lib"
cp "$interpreter" "$output_directory/bin/python3"
cp -a "$source_stdlib" "$output_stdlib"
cd "$output_stdlib"
rm -rf config-* ensurepip idlelib pydoc_data site-packages sitecustomize.py sqlite3 test tkinter turtledemo unittest venv
for module in _curses _dbm _gdbm _hashlib _sqlite3 _ssl _test _tkinter _xx readline xx; do
  rm -f lib-dynload/"$module"*
done
find . -name __pycache__ -prune -exec rm -r {} +
find . -type l -xtype l -delete

# ldd reads the original files, because their RPATH can be relative to $ORIGIN.
# libgcc_s is loaded only when a thread exits, so ldd does not list it.
{
  ldd "$interpreter"
  for module in lib-dynload/*.so; do ldd "$source_stdlib/$module"; done
  echo libgcc_s.so.1 '=>' /usr/lib/*/libgcc_s.so.1
} | awk '$2 == "=>" && !seen[$1]++ { print $3 }' | xargs cp -L -t "$output_directory/lib"
cp -L "$(patchelf --print-interpreter "$interpreter")" "$output_directory/lib/ld.so"
# A library that has its own search path would override the interpreter's.
for library in "$output_directory"/lib/lib*.so* lib-dynload/*.so; do
  [ -z "$(patchelf --print-rpath "$library")" ] || patchelf --remove-rpath "$library"
done
# RPATH, unlike RUNPATH, applies to indirect dependencies and takes precedence over an image's LD_LIBRARY_PATH.
patchelf --set-interpreter "$output_directory/lib/ld.so" --force-rpath --set-rpath "$output_directory/lib" \
  "$output_directory/bin/python3"
"$output_directory/bin/python3" -I -m compileall -q "$output_stdlib"
