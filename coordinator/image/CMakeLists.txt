pkg_check_modules(CODECS REQUIRED IMPORTED_TARGET libjpeg libpng libwebp libwebpdemux)

trireme_library(image
    SOURCES idefics3.c image_file.c jpeg.c picture.c png.c processor.c qwen.c resize.c webp.c
    LINKS trireme_base trireme_schedule PkgConfig::CODECS)
set_source_files_properties(resize.c PROPERTIES COMPILE_OPTIONS -ftree-vectorize)
