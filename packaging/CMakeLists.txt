install(TARGETS farblkd farblk)

file(GLOB_RECURSE manuals CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/man/*.[1-8])
foreach(manual ${manuals})
  string(REGEX MATCH ".$" section ${manual})
  install(FILES ${manual} DESTINATION ${CMAKE_INSTALL_MANDIR}/man${section})
endforeach()

foreach(program farblkd farblk)
  install(FILES completion.bash RENAME ${program}
    DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions)
endforeach()

install(FILES farblkd.conf alerts.yml grafana-dashboard.json
  DESTINATION ${CMAKE_INSTALL_DOCDIR}/examples)
install(FILES 60-farblk.rules DESTINATION lib/udev/rules.d)
install(FILES systemd/farblkd.socket systemd/farblk-snapshot@.timer systemd/farblk-backup@.timer
  DESTINATION lib/systemd/system)

# The units name the programs in full, and the prefix is known only when installing.
foreach(unit farblkd.service farblk-map@.service farblk-snapshot@.service farblk-backup@.service)
  install(CODE "
    set(bindir [[${CMAKE_INSTALL_BINDIR}]])
    cmake_path(ABSOLUTE_PATH bindir BASE_DIRECTORY \"\${CMAKE_INSTALL_PREFIX}\")
    set(units \"\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}/lib/systemd/system\")
    message(STATUS \"Installing: \${units}/${unit}\")
    configure_file([[${CMAKE_CURRENT_SOURCE_DIR}/systemd/${unit}.in]] \"\${units}/${unit}\"
      @ONLY NO_SOURCE_PERMISSIONS)
    list(APPEND CMAKE_INSTALL_MANIFEST_FILES \"\${CMAKE_INSTALL_PREFIX}/lib/systemd/system/${unit}\")")
endforeach()
