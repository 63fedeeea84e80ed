# Run as a script. Writes the C++ file OUTPUT, which defines EmbeddedFiles() of
# coordinator/web/embedded_files.h with the contents of the list FILES.

set(entries)
foreach(path IN LISTS FILES)
  cmake_path(GET path FILENAME name)
  file(READ ${path} content HEX)
  string(REGEX REPLACE "(..)" "\\\\x\\1" content "${content}")
  string(APPEND entries "      {\"${name}\", \"${content}\"sv},\n")
endforeach()
file(WRITE ${OUTPUT} "#include \"coordinator/web/embedded_files.h\"

std::map<std::string_view, std::string_view> halfstep::coordinator::EmbeddedFiles() {
  using std::string_view_literals::operator\"\"sv;
  return {
${entries}  };
}
")
